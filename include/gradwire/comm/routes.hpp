#pragma once

// The algorithms of the collectives. With N ranks and m bytes in all, reduce-scatter and all-gather
// each send m (N - 1) / N bytes per rank, which is the least possible.

#include <algorithm>
#include <array>
#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "gradwire/comm/group.hpp"
#include "gradwire/comm/reduction.hpp"
#include "gradwire/core/range.hpp"

namespace gradwire::detail {

/// Each rank's part of a collective's memory.
using Parts = FunctionRef<std::span<std::byte>(int rank)>;
using ReadParts = FunctionRef<std::span<const std::byte>(int rank)>;

/// `input` cut by `bytes`. Each rank gets the reduction of its own part in `output`, which is either that
/// part of `input` or other memory.
struct Scatter {
  std::span<const std::byte> input;
  Partition bytes;
  std::span<std::byte> output;
  Reduction reduction;

  [[nodiscard]] std::span<const std::byte> chunk(int rank, std::size_t index, std::size_t length) const {
    return bytes[rank].chunk(index, length).of(input);
  }
  [[nodiscard]] std::span<std::byte> output_chunk(std::size_t index, std::size_t length) const {
    return Range{0, output.size()}.chunk(index, length).of(output);
  }
};

/// Called in order for each window of a reduce-scatter, as soon as it is reduced and while it is in the
/// cache. A window is a range of bytes counted from the start of each rank's part, and the same on all ranks.
using AfterWindow = FunctionRef<void(Range window)>;

/// A way to run collectives among two or more ranks. A backend whose library has its own supplies a route.
class Route {
 public:
  virtual ~Route() = default;
  virtual void reduce_scatter(Group& group, const Scatter& job, AfterWindow then) = 0;
  /// Every rank ends with every rank's part. Parts may differ in length.
  virtual void all_gather(Group& group, Parts parts) = 0;
  /// The same, complete once the group has finished the ticket.
  virtual Ticket start_all_gather(Group& group, Parts parts) {
    all_gather(group, parts);
    return 0;
  }
  /// One of the same kind, for another channel.
  [[nodiscard]] virtual std::unique_ptr<Route> another() const = 0;

  virtual void all_reduce(Group& group, std::span<std::byte> data, const Reduction& reduction) {
    const Partition bytes{data.size(), group.size(), cache_line};
    reduce_scatter(group, {data, bytes, bytes[group.rank()].of(data), reduction}, [&](Range window) {
      all_gather(group, [&](int rank) { return bytes[rank].window(window).of(data); });
    });
  }

  /// An all-gather of the parts of one array.
  virtual void complete(Group& group, std::span<std::byte> data, const Partition& bytes) {
    all_gather(group, [&](int rank) { return bytes[rank].of(data); });
  }

  /// The root sends short data to everyone. Long data it deals out, and an all-gather completes it, so
  /// that the root sends less than twice its length, for any number of ranks.
  virtual void broadcast(Group& group, std::span<std::byte> data, int root) {
    const bool deal = group.size() > 2 && data.size() > (32 << 10);
    const Partition bytes{data.size(), group.size(), cache_line};
    const auto share = [&](int rank) { return deal ? bytes[rank].of(data) : data; };
    const std::span<std::byte> none;
    all_to_all(
        group, [&](int to) { return group.rank() == root ? share(to) : none; },
        [&](int from) { return from == root ? share(group.rank()) : none; });
    if (deal) complete(group, data, bytes);
  }

  /// Sends `outgoing(r)` to each other rank r, and receives `incoming(r)` from it.
  static void all_to_all(Group& group, ReadParts outgoing, Parts incoming) {
    group.finish(start_all_to_all(group, outgoing, incoming));
  }

  static Ticket start_all_to_all(Group& group, ReadParts outgoing, Parts incoming) {
    for (int distance = 1; distance < group.size(); ++distance) {
      group.send(group.after(distance), outgoing(group.after(distance)));
      group.receive(group.after(-distance), incoming(group.after(-distance)));
    }
    return group.start();
  }
};

/// Every rank talks to every other at once: one round per chunk, and sums in the order of the ranks.
class DirectRoute : public Route {
 public:
  void reduce_scatter(Group& group, const Scatter& job, AfterWindow then) override {
    const std::size_t length = chunk_length(group, job, static_cast<std::size_t>(group.size() - 1));
    for (std::size_t i = 0; i * length < job.bytes.longest(); ++i) {
      reduce_in_one_round(
          group, job.reduction, [&](int rank) { return job.chunk(rank, i, length); }, length,
          job.output_chunk(i, length));
      then({i * length, (i + 1) * length});
    }
  }

  /// A few bytes cost less than a second round, so every rank gets all of them and reduces them itself.
  void all_reduce(Group& group, std::span<std::byte> data, const Reduction& reduction) override {
    const bool few = data.size() <= short_message_bytes &&
                     data.size() * static_cast<std::size_t>(group.size() - 1) <= 4 * short_message_bytes;
    if (!few || !reaches_all_at_once(group)) return Route::all_reduce(group, data, reduction);
    reduce_in_one_round(
        group, reduction, [&](int /*rank*/) { return data; }, short_message_bytes, data);
  }

  void all_gather(Group& group, Parts parts) override {
    group.finish(DirectRoute::start_all_gather(group, parts));
  }

  Ticket start_all_gather(Group& group, Parts parts) override {
    return start_all_to_all(
        group, [&](int /*to*/) { return parts(group.rank()); }, parts);
  }

  [[nodiscard]] std::unique_ptr<Route> another() const override { return std::make_unique<DirectRoute>(); }

 protected:
  [[nodiscard]] virtual bool reaches_all_at_once(const Group& /*group*/) const { return true; }

  static std::size_t chunk_length(const Group& group, const Scatter& job, std::size_t at_once) {
    return std::min(chunk_bytes(group.memory(), group.reach(), at_once),
                    round_up(job.bytes.longest(), cache_line));
  }

  std::span<std::byte> room(const Group& group, std::size_t bytes) {
    if (room_.size() < bytes) room_ = group.memory().allocate(bytes);
    return room_.span();
  }

 private:
  /// Each rank r reduces what the ranks have as `input(r)`, which is at most `length` bytes.
  void reduce_in_one_round(Group& group, const Reduction& reduction, ReadParts input, std::size_t length,
                           std::span<std::byte> output) {
    terms_.resize(static_cast<std::size_t>(group.size()));
    const std::span<std::byte> inbox = room(group, length * (terms_.size() - 1));
    for (int distance = 1; distance < group.size(); ++distance) {
      group.send(group.after(distance), input(group.after(distance)));
      group.receive(group.after(-distance),
                    inbox.subspan(static_cast<std::size_t>(distance - 1) * length, output.size()));
    }
    group.borrow([&](std::span<const Receive> arrived) {
      for (int distance = 0; distance < group.size(); ++distance) {
        const int rank = group.after(-distance);
        const std::byte* bytes =
            distance == 0 ? input(rank).data() : arrived[static_cast<std::size_t>(distance - 1)].bytes.data();
        terms_[static_cast<std::size_t>(rank)] = {bytes, reduction.weight_of(rank)};
      }
      group.memory().fold(reduction, terms_, group.size(), output);
    });
  }

  Buffer<std::byte> room_;
  std::vector<Term> terms_;
};

/// Each rank sends to the next alone, in N - 1 rounds per chunk (Patarasuk and Yuan, 2009).
class RingRoute final : public DirectRoute {
 public:
  /// The sum for rank r starts at rank r + 1 and goes once around, each rank adding its own term.
  void reduce_scatter(Group& group, const Scatter& job, AfterWindow then) override {
    if (!job.reduction.in_stages) return DirectRoute::reduce_scatter(group, job, then);
    const std::size_t length = chunk_length(group, job, 3);
    const std::span<std::byte> buffers = room(group, 3 * length);
    for (std::size_t i = 0; i * length < job.bytes.longest(); ++i) {
      std::span<const std::byte> outgoing = job.chunk(group.after(-1), i, length);
      for (int round = 1; round < group.size(); ++round) {
        const bool last = round == group.size() - 1;
        const std::span<const std::byte> own = job.chunk(group.after(-1 - round), i, length);
        // Partial sums take turns in two buffers, since the next rank reads one while this one writes.
        const std::span<std::byte> sum =
            last ? job.output_chunk(i, length)
                 : buffers.subspan(round % 2 == 0 ? length : 2 * length, own.size());
        group.send(group.after(1), outgoing);
        group.receive(group.after(-1), buffers.first(own.size()));
        group.borrow([&](std::span<const Receive> arrived) {
          const std::array terms{
              Term{arrived[0].bytes.data(), round == 1 ? job.reduction.weight_of(group.after(-1)) : 1},
              Term{own.data(), job.reduction.weight_of(group.rank())}};
          group.memory().fold(job.reduction, terms, last ? group.size() : 1, sum);
        });
        outgoing = sum;
      }
      then({i * length, (i + 1) * length});
    }
  }

  void all_gather(Group& group, Parts parts) override {
    for (int round = 0; round < group.size() - 1; ++round) {
      group.send(group.after(1), parts(group.after(-round)));
      group.receive(group.after(-1), parts(group.after(-round - 1)));
      group.transfer();
    }
  }

  Ticket start_all_gather(Group& group, Parts parts) override {
    if (group.size() == 2) return DirectRoute::start_all_gather(group, parts);
    all_gather(group, parts);
    return 0;
  }

  [[nodiscard]] std::unique_ptr<Route> another() const override { return std::make_unique<RingRoute>(); }

 private:
  [[nodiscard]] bool reaches_all_at_once(const Group& group) const override { return group.size() == 2; }
};

}  // namespace gradwire::detail
