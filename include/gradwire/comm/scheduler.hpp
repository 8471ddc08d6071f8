#pragma once

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <span>
#include <utility>
#include <vector>

#include "gradwire/comm/group.hpp"
#include "gradwire/core/algorithms.hpp"

namespace gradwire::detail {

/// Takes a task as far as it can go, and returns whether it is done. Otherwise the task has started a round
/// of messages, and this is called again when that round has ended.
using Advance = FunctionRef<bool(Task&)>;

/// Keeps many tasks in flight, so that on a link with delay none waits for the reply to another. The order of
/// their rounds depends only on the calls made here, never on timing, so it is the same on all ranks.
class Scheduler {
 public:
  /// Through shared memory nothing is gained by a second task, and one alone stays in the cache.
  Scheduler(const Memory& memory, const Wire& wire)
      : memory_(&memory), pipelines_(wire.reach() == Reach::network), most_in_flight_(wire.window_bytes()) {}

  /// Starts a task with `room_bytes` of memory to itself, once `window_bytes` more fit into the window. All
  /// ranks give the same `window_bytes`. `operation` is an `Advance` that lives until the task is done.
  template <std::invocable<Task&> Operation>
  void submit(Operation& operation, Task task, std::size_t room_bytes, std::size_t window_bytes) {
    start(operation, task, room_bytes, window_bytes);
  }

  /// Advances tasks, the oldest first, until `needed` is false or none is left.
  void run_while(FunctionRef<bool()> needed) {
    while (oldest_ < queue_.size() && needed()) {
      const Entry entry = queue_[oldest_++];
      if (2 * oldest_ >= queue_.size())
        queue_.erase(queue_.begin(), queue_.begin() + static_cast<std::ptrdiff_t>(std::exchange(oldest_, 0)));
      if (entry.wave == wave_) next_wave();
      entry.task.awaited->finish(entry.task.ticket);
      advance(entry);
    }
    if (oldest_ == queue_.size()) next_wave();
  }

  void drain() {
    run_while([] { return true; });
  }

 private:
  struct Entry {
    Advance operation;
    Task task;
    std::size_t room, window_bytes;
    std::size_t wave = 0;  ///< Of its last turn.
  };

  struct Room {
    Buffer<std::byte> memory;
    bool taken = false;
  };

  void start(Advance operation, Task task, std::size_t room_bytes, std::size_t window_bytes) {
    window_bytes = std::max(window_bytes, most_in_flight_ / 1024);
    run_while([&] { return queue_.size() - oldest_ > 1 && in_flight_ + window_bytes > most_in_flight_; });
    in_flight_ += window_bytes;
    if (any_ended_) next_wave();
    const std::size_t room = take_room(room_bytes);
    queue_.reserve(2 * rooms_.size());  // However many rounds the tasks take.
    task.room = rooms_[room].memory.span().first(room_bytes);
    advance({operation, task, room, window_bytes});
    if (!pipelines_) drain();
  }

  void advance(Entry entry) {
    bool done = false;
    const auto take_turn = [&] { done = entry.operation(entry.task); };
    entry.task.in_lane ? memory_->in_lane(take_turn) : take_turn();
    entry.wave = wave_;
    if (!done) return queue_.push_back(entry);
    any_ended_ = true;
    rooms_[entry.room].taken = false;
    in_flight_ -= entry.window_bytes;
  }

  /// The turns of one wave run at once on a GPU. So a task has one turn in each, and a room has one owner.
  void next_wave() {
    memory_->flush();
    ++wave_;
    any_ended_ = false;
  }

  /// Rooms only grow, and the first free one is taken, so a step that repeats the last allocates nothing.
  std::size_t take_room(std::size_t bytes) {
    const std::size_t index = find_index(rooms_, [](const Room& each) { return !each.taken; });
    Room& room = index < rooms_.size() ? rooms_[index] : rooms_.emplace_back();
    if (room.memory.size() < bytes) {
      room.memory = {};  // Frees the old memory first.
      room.memory = memory_->allocate(bytes);
    }
    room.taken = true;
    return index;
  }

  const Memory* memory_;
  bool pipelines_;
  std::size_t most_in_flight_;
  std::vector<Entry> queue_;  ///< From `oldest_` on, the tasks that wait for a round.
  std::size_t oldest_ = 0;
  std::size_t in_flight_ = 0;
  std::vector<Room> rooms_;
  std::size_t wave_ = 0;
  bool any_ended_ = false;  ///< In this wave.
};

}  // namespace gradwire::detail
