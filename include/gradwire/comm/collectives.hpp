#pragma once

#include <algorithm>
#include <cstddef>
#include <exception>
#include <memory>
#include <span>
#include <utility>

#include "gradwire/comm/routes.hpp"
#include "gradwire/comm/scheduler.hpp"

namespace gradwire::detail {

/// A channel's collectives over one kind of memory. They count on ranks having agreed on the call.
class Collectives {
 public:
  Collectives(Group group, std::unique_ptr<Route> route)
      : group_(std::move(group)), route_(std::move(route)), scheduler_(group_.memory(), group_.wire()) {}

  [[nodiscard]] const Group& group() const { return group_; }
  Group& group() { return group_; }
  [[nodiscard]] Route& route() const { return *route_; }
  Scheduler& scheduler() { return scheduler_; }

  void copy(std::span<const std::byte> from, std::span<std::byte> to) const {
    group_.memory().copy(from, to);
  }

  /// See `Route::is_native`.
  [[nodiscard]] bool is_native(const Reduction& reduction) const {
    return !alone() && route_->is_native(group_, &reduction);
  }

  // One chunk, as a part of a task. See `Route`. With one rank, reductions ignore their weights.

  /// With a `stride`, see `Route::all_gather_padded`.
  bool all_gather(Task& task, Parts parts, std::size_t stride = 0) {
    if (alone()) return true;
    return stride > 0 ? route_->all_gather_padded(group_, task, parts, stride)
                      : route_->all_gather(group_, task, parts);
  }

  /// `data` may end with padding, which is overwritten.
  bool all_gather(Task& task, std::span<std::byte> data, const Chunk& bytes) {
    return all_gather(
        task, [&](int rank) { return bytes[rank].of(data); }, bytes.even_stride(data.size()));
  }

  bool all_to_all(Task& task, ReadParts outgoing, Parts incoming) {
    Route::list_all_to_all(group_, outgoing, incoming);
    return alone() || group_.run_round(task);
  }

  /// The same for messages that are needed only while `use` runs, which gets them wherever they lie. They are
  /// all equally long. `use` must not wait.
  bool all_to_all(Task& task, ReadParts outgoing, Parts incoming, FunctionRef<void(ReadParts)> use) {
    if (alone()) {
      use(incoming);
      return true;
    }
    Route::list_all_to_all(group_, outgoing, incoming);
    std::exception_ptr error;  // A wire must end its reading first.
    const bool done = group_.run_round(task, [&](std::span<const Receive> arrived) {
      try {
        use([&](int from) { return arrived[static_cast<std::size_t>(group_.after(-from - 1))].bytes; });
      } catch (...) {
        error = std::current_exception();
      }
    });
    if (error) std::rethrow_exception(error);
    return done;
  }

  /// The room that an `all_reduce` of so many bytes needs.
  [[nodiscard]] std::size_t room_to_reduce(std::size_t bytes, const Reduction& reduction) const {
    if (is_native(reduction)) return 0;
    if (in_one_round(bytes)) return group_.peers() * round_up(bytes, cache_line);
    return route_->room_bytes(group_, {{}, {shares_of(bytes)}, {}, reduction});
  }

  bool all_reduce(Task& task, std::span<std::byte> data, const Reduction& reduction,
                  std::span<std::byte> room) {
    if (alone()) return true;
    if (is_native(reduction)) return route_->native_all_reduce(group_, task, data, reduction);
    if (in_one_round(data.size())) {
      return route_->reduce_in_one_round(group_, task, {data, {{data.size()}}, data, reduction, room},
                                         [&](int /*rank*/) { return data; });
    }
    const Chunk bytes{shares_of(data.size())};
    const Scatter job{data, bytes, bytes[group_.rank()].of(data), reduction, room};
    if (!task.gathers && !route_->reduce_scatter(group_, task, job)) return false;
    task.gathers = !all_gather(task, data, bytes);
    return !task.gathers;
  }

  // Whole arrays. Their chunks travel together, and all have arrived when the call returns.

  void all_reduce(std::span<std::byte> data, const Reduction& reduction) {
    if (alone()) return;
    const std::size_t length = chunk_length(data.size(), &reduction);
    const auto chunk = [&](std::size_t index) { return Range{0, data.size()}.chunk(index, length).of(data); };
    const auto advance = [&, this](Task& task) {
      return all_reduce(task, chunk(task.chunk), reduction, task.room);
    };
    for (std::size_t i = 0; i * length < data.size(); ++i)
      scheduler_.submit(advance, {.chunk = i}, room_to_reduce(chunk(i).size(), reduction), chunk(i).size());
    scheduler_.drain();
  }

  /// `output` gets the reduction of this rank's share of `input`, and may be that share.
  void reduce_scatter(std::span<const std::byte> input, const Partition& shares, std::span<std::byte> output,
                      const Reduction& reduction) {
    if (alone()) return copy(input, output);
    const std::size_t length = route_->window_bytes(group_, &reduction);
    const auto job = [&](std::size_t index, std::span<std::byte> room) {
      const Range window = Range{0, shares.longest()}.chunk(index, length);
      return Scatter{
          input, {shares, window}, Range{0, output.size()}.window(window).of(output), reduction, room};
    };
    const auto advance = [&](Task& task) {
      return route_->reduce_scatter(group_, task, job(task.chunk, task.room));
    };
    for (std::size_t i = 0; i * length < shares.longest(); ++i) {
      scheduler_.submit(advance, {.chunk = i}, route_->room_bytes(group_, job(i, {})),
                        group_.peers() * job(i, {}).stride());
    }
    scheduler_.drain();
  }

  void all_gather(std::span<std::byte> data, const Partition& shares) {
    const auto advance = [&, this](Task& task) { return all_gather(task, data, {shares}); };
    scheduler_.submit(advance, {}, 0, data.size());
    scheduler_.drain();
  }

  /// Copies the root's `count` arrays to all ranks.
  void broadcast(std::size_t count, FunctionRef<std::span<std::byte>(std::size_t)> array, int root) {
    const auto chunk = [&, this](const Task& task) {
      const std::span<std::byte> all = array(task.item);
      return Range{0, all.size()}.chunk(task.chunk, chunk_length(all.size(), nullptr)).of(all);
    };
    const auto advance = [&, this](Task& task) { return broadcast(task, chunk(task), root); };
    for (std::size_t item = 0; item < count && !alone(); ++item) {
      for (Task task{.item = item}; !chunk(task).empty(); ++task.chunk)
        scheduler_.submit(advance, task, 0, chunk(task).size());
    }
    scheduler_.drain();
  }

  void broadcast(std::span<std::byte> data, int root) {
    broadcast(
        1, [&](std::size_t /*only*/) { return data; }, root);
  }

  /// Sends `outgoing(r)` to each other rank r, and receives `incoming(r)` from it.
  void all_to_all(ReadParts outgoing, Parts incoming) { group_.finish(start_all_to_all(outgoing, incoming)); }

  /// The same, complete once the group has finished the ticket.
  Ticket start_all_to_all(ReadParts outgoing, Parts incoming) {
    Route::list_all_to_all(group_, outgoing, incoming);
    return group_.start();
  }

 private:
  [[nodiscard]] bool alone() const { return group_.size() == 1; }
  [[nodiscard]] Partition shares_of(std::size_t bytes) const { return {bytes, group_.size(), cache_line}; }

  /// Of a chunk that lies in one piece, and has a window for each rank.
  [[nodiscard]] std::size_t chunk_length(std::size_t bytes, const Reduction* reduction) const {
    const std::size_t window =
        std::min(route_->window_bytes(group_, reduction), round_up(bytes + 1, cache_line));
    return window * (group_.peers() + 1);
  }

  /// Whether every rank gets all terms of an all-reduce, and adds them itself. A few more bytes cost less
  /// than a second round, and two ranks send no more that way. Through shared memory only a short message is
  /// copied before its sender overwrites it.
  [[nodiscard]] bool in_one_round(std::size_t bytes) const {
    const bool few = bytes <= short_message_bytes && bytes * group_.peers() <= 4 * short_message_bytes;
    return (few || (group_.size() == 2 && group_.reach() == Reach::network)) && route_->is_direct(group_);
  }

  /// The root sends a short chunk to everyone. A long one it deals out, and an all-gather completes it, so
  /// that the root sends less than twice its length, for any number of ranks.
  bool broadcast(Task& task, std::span<std::byte> data, int root) {
    if (route_->is_native(group_, nullptr)) return route_->native_broadcast(group_, task, data, root);
    const bool deals = group_.size() > 2 && data.size() > (32 << 10);
    const Chunk bytes{shares_of(data.size())};
    const auto share = [&](int rank) { return deals ? bytes[rank].of(data) : data; };
    const auto outgoing = [&](int to) { return group_.rank() == root ? share(to) : std::span<std::byte>(); };
    const auto incoming = [&](int from) {
      return from == root ? share(group_.rank()) : std::span<std::byte>();
    };
    if (!task.gathers && !all_to_all(task, outgoing, incoming)) return false;
    task.gathers = true;
    return !deals || all_gather(task, data, bytes);
  }

  Group group_;
  std::unique_ptr<Route> route_;
  Scheduler scheduler_;
};

}  // namespace gradwire::detail
