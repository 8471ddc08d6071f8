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

/// A way to run collectives among two or more ranks. A backend whose library has its own supplies a route.
class Route {
 public:
  virtual ~Route() = default;
  virtual void reduce_scatter(Group& group, const Scatter& job) = 0;
  /// Every rank ends with every rank's part. Parts may differ in length.
  virtual void all_gather(Group& group, Parts parts) = 0;
  /// One of the same kind, for another channel.
  [[nodiscard]] virtual std::unique_ptr<Route> another() const = 0;

  virtual void all_reduce(Group& group, std::span<std::byte> data, const Reduction& reduction) {
    const Partition bytes{data.size(), group.size(), cache_line};
    reduce_scatter(group, {data, bytes, bytes[group.rank()].of(data), reduction});
    complete(group, data, bytes);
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
    for (int distance = 1; distance < group.size(); ++distance) {
      group.send(group.after(distance), outgoing(group.after(distance)));
      group.receive(group.after(-distance), incoming(group.after(-distance)));
    }
    group.transfer();
  }
};

/// Every rank talks to every other at once: one round per chunk, and sums in the order of the ranks.
class DirectRoute : public Route {
 public:
  void reduce_scatter(Group& group, const Scatter& job) override {
    const auto ranks = static_cast<std::size_t>(group.size());
    const std::size_t length = chunk_length(group, job, ranks - 1);
    const std::span<std::byte> inbox = room(group, length * (ranks - 1));
    terms_.resize(ranks);
    for (std::size_t i = 0; i * length < job.bytes.longest(); ++i) {
      const std::span<std::byte> output = job.output_chunk(i, length);
      for (int distance = 1; distance < group.size(); ++distance) {
        group.send(group.after(distance), job.chunk(group.after(distance), i, length));
        group.receive(group.after(-distance),
                      inbox.subspan(static_cast<std::size_t>(distance - 1) * length, output.size()));
      }
      group.borrow([&](std::span<const Receive> arrived) {
        for (int distance = 0; distance < group.size(); ++distance) {
          const int rank = group.after(-distance);
          const std::byte* bytes = distance == 0
                                       ? job.chunk(rank, i, length).data()
                                       : arrived[static_cast<std::size_t>(distance - 1)].bytes.data();
          terms_[static_cast<std::size_t>(rank)] = {bytes, job.reduction.weight_of(rank)};
        }
        group.memory().fold(job.reduction, terms_, group.size(), output);
      });
    }
  }

  void all_gather(Group& group, Parts parts) override {
    all_to_all(
        group, [&](int /*to*/) { return parts(group.rank()); }, parts);
  }

  [[nodiscard]] std::unique_ptr<Route> another() const override { return std::make_unique<DirectRoute>(); }

 protected:
  /// Long enough to hide latency, and short enough that `at_once` chunks take little memory.
  static std::size_t chunk_length(const Group& group, const Scatter& job, std::size_t at_once) {
    const std::size_t chunk = group.memory().chunk_bytes();
    const std::size_t length = std::clamp(8 * chunk / at_once, chunk / 16, chunk);
    return round_up(std::min(length, job.bytes.longest()), cache_line);
  }

  std::span<std::byte> room(const Group& group, std::size_t bytes) {
    if (room_.size() < bytes) room_ = group.memory().allocate(bytes);
    return room_.span();
  }

 private:
  Buffer<std::byte> room_;
  std::vector<Term> terms_;
};

/// Each rank sends to the next alone, in N - 1 rounds per chunk (Patarasuk and Yuan, 2009).
class RingRoute final : public DirectRoute {
 public:
  /// The sum for rank r starts at rank r + 1 and goes once around, each rank adding its own term.
  void reduce_scatter(Group& group, const Scatter& job) override {
    if (!job.reduction.in_stages) return DirectRoute::reduce_scatter(group, job);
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
    }
  }

  void all_gather(Group& group, Parts parts) override {
    for (int round = 0; round < group.size() - 1; ++round) {
      group.send(group.after(1), parts(group.after(-round)));
      group.receive(group.after(-1), parts(group.after(-round - 1)));
      group.transfer();
    }
  }

  [[nodiscard]] std::unique_ptr<Route> another() const override { return std::make_unique<RingRoute>(); }
};

}  // namespace gradwire::detail
