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

/// An array is cut into a share for each rank, and a chunk takes the same window of every share.
struct Chunk {
  Partition shares;
  Range window{0, SIZE_MAX / 16};  ///< Counted from the start of a share.

  [[nodiscard]] Range operator[](int rank) const { return shares[rank].window(window); }
  [[nodiscard]] std::size_t longest() const { return Range{0, shares.longest()}.window(window).size(); }
  [[nodiscard]] bool whole() const { return longest() == shares.longest(); }

  /// The distance between parts, if it is the same for all and an array of `length` has that much for each,
  /// and else 0.
  [[nodiscard]] std::size_t even_stride(std::size_t length) const {
    const std::size_t stride = shares.longest(),
                      before_last = stride * static_cast<std::size_t>(shares.parts - 1);
    const bool even =
        shares.cuts == nullptr && shares[shares.parts - 1].begin == std::min(shares.count, before_last);
    return whole() && even && before_last + stride <= length ? stride : 0;
  }

  /// The same chunk, counted in bytes.
  [[nodiscard]] Chunk times(std::size_t bytes) const {
    return {shares.times(bytes), {window.begin * bytes, window.end * bytes}};
  }
};

/// One chunk of a reduce-scatter. Each rank gets the reduction of its own part of `input` in `output`, which
/// is either that part or other memory. In the first case the input may end with padding, which is
/// overwritten.
struct Scatter {
  std::span<const std::byte> input;
  Chunk bytes;
  std::span<std::byte> output;
  Reduction reduction;
  std::span<std::byte> room{};  ///< As long as `Route::room_bytes` says.

  [[nodiscard]] std::span<const std::byte> part(int rank) const { return bytes[rank].of(input); }
  [[nodiscard]] std::size_t stride() const { return round_up(bytes.longest(), cache_line); }

  /// The room is a row of buffers, each of which holds any part.
  [[nodiscard]] std::span<std::byte> buffer(std::size_t number, std::size_t length) const {
    return room.subspan(number * stride(), length);
  }
};

/// A way to run collectives among two or more ranks. This one has every rank talk to every other at once, and
/// sums in the order of the ranks.
///
/// The calls that take a `Task` return whether they are done. Until then the task makes the same call again
/// after each round.
class Route {
 public:
  virtual ~Route() = default;

  /// One of the same kind, for another channel.
  [[nodiscard]] virtual std::unique_ptr<Route> another() const { return std::make_unique<Route>(); }

  /// The length of a chunk's window. `reduction` is null for a collective that only moves data.
  virtual std::size_t window_bytes(const Group& group, const Reduction* /*reduction*/) {
    return std::min(chunk_bytes(group.memory(), group.reach(), group.peers()), group.wire().longest_chunk());
  }

  virtual std::size_t room_bytes(const Group& group, const Scatter& job) {
    return group.peers() * job.stride();
  }

  virtual bool reduce_scatter(Group& group, Task& task, const Scatter& job) {
    return reduce_in_one_round(group, task, job, [&](int rank) { return job.part(rank); });
  }

  /// Every rank ends with every rank's part. Parts may differ in length.
  virtual bool all_gather(Group& group, Task& task, Parts parts) {
    list_all_to_all(
        group, [&](int /*to*/) { return parts(group.rank()); }, parts);
    return group.run_round(task);
  }

  /// The same for parts that begin `stride` bytes apart, and each have that much memory to themselves.
  virtual bool all_gather_padded(Group& group, Task& task, Parts parts, std::size_t /*stride*/) {
    return all_gather(group, task, parts);
  }

  /// Whether it sends to all ranks at once, so that a short all-reduce can do with one round.
  virtual bool is_direct(const Group& /*group*/) { return true; }

  /// Whether a host's ranks add their terms before the sum crosses the network, which takes terms that are
  /// wide enough for a partial sum.
  virtual bool sums_by_host(const Group& /*group*/) { return false; }

  /// Whether its library has collectives of its own that keep the promises of this reduction, or with null,
  /// that move data. Only then are the next two called, on a whole array.
  [[nodiscard]] virtual bool is_native(const Group& /*group*/, const Reduction* /*reduction*/) const {
    return false;
  }
  virtual bool native_all_reduce(Group& /*group*/, Task& /*task*/, std::span<std::byte> /*data*/,
                                 const Reduction& /*reduction*/) {
    throw Error("this route has no all-reduce of its own.");
  }
  virtual bool native_broadcast(Group& /*group*/, Task& /*task*/, std::span<std::byte> /*data*/,
                                int /*root*/) {
    throw Error("this route has no broadcast of its own.");
  }

  /// Each rank r reduces what the ranks have as `input(r)`.
  bool reduce_in_one_round(Group& group, Task& task, const Scatter& job, ReadParts input) {
    const std::span<const std::byte> own = input(group.rank());
    for (int distance = 1; distance < group.size(); ++distance) {
      group.send(group.after(distance), input(group.after(distance)));
      group.receive(group.after(-distance), job.buffer(static_cast<std::size_t>(distance - 1), own.size()));
    }
    terms_.resize(static_cast<std::size_t>(group.size()));
    return group.run_round(task, [&](std::span<const Receive> arrived) {
      for (std::size_t distance = 0; distance < terms_.size(); ++distance) {
        const int rank = group.after(-static_cast<int>(distance));
        terms_[static_cast<std::size_t>(rank)] = {
            distance == 0 ? own.data() : arrived[distance - 1].bytes.data(), job.reduction.weight_of(rank)};
      }
      group.memory().fold(job.reduction, terms_, group.size(), job.output);
    });
  }

  /// Lists a round that sends `outgoing(r)` to each other rank r, and receives `incoming(r)` from it.
  static void list_all_to_all(Group& group, ReadParts outgoing, Parts incoming) {
    for (int distance = 1; distance < group.size(); ++distance) {
      group.send(group.after(distance), outgoing(group.after(distance)));
      group.receive(group.after(-distance), incoming(group.after(-distance)));
    }
  }

 private:
  std::vector<Term> terms_;
};

/// Each rank sends to the next alone, in N - 1 rounds per chunk (Patarasuk and Yuan, 2009).
class RingRoute final : public Route {
 public:
  [[nodiscard]] std::unique_ptr<Route> another() const override { return std::make_unique<RingRoute>(); }

  std::size_t room_bytes(const Group& group, const Scatter& job) override {
    return job.reduction.in_stages ? std::min<std::size_t>(group.peers(), 3) * job.stride()
                                   : Route::room_bytes(group, job);
  }

  /// The sum for rank r starts at rank r + 1 and goes once around, each rank adding its own term.
  bool reduce_scatter(Group& group, Task& task, const Scatter& job) override {
    if (!job.reduction.in_stages) return Route::reduce_scatter(group, task, job);
    const auto own = [&](int round) { return job.part(group.after(-2 - round)); };
    // Partial sums take turns in two buffers, since the next rank reads one while this one writes the other.
    const auto partial = [&](int round) { return job.buffer(round % 2 == 0 ? 1 : 2, own(round).size()); };
    return task.run_rounds(group.size() - 1, [&](int round) {
      const bool last = round == group.size() - 2;
      group.send(group.after(1), round == 0 ? own(-1) : partial(round - 1));
      group.receive(group.after(-1), job.buffer(0, own(round).size()));
      return group.run_round(task, [&](std::span<const Receive> arrived) {
        const std::array terms{
            Term{arrived[0].bytes.data(), round == 0 ? job.reduction.weight_of(group.after(-1)) : 1},
            Term{own(round).data(), job.reduction.weight_of(group.rank())}};
        group.memory().fold(job.reduction, terms, last ? group.size() : 1,
                            last ? job.output : partial(round));
      });
    });
  }

  bool all_gather(Group& group, Task& task, Parts parts) override {
    return task.run_rounds(group.size() - 1, [&](int round) {
      group.send(group.after(1), parts(group.after(-round)));
      group.receive(group.after(-1), parts(group.after(-round - 1)));
      return group.run_round(task);
    });
  }

  bool is_direct(const Group& group) override { return group.size() == 2; }
};

}  // namespace gradwire::detail
