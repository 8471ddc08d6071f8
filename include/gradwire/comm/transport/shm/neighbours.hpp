#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "gradwire/comm/transport/shm/board.hpp"
#include "gradwire/comm/transport/shm/heap.hpp"

namespace gradwire::detail {

/// Tells each of `ranks` this rank's `value`, and returns theirs, in that order.
template <class T>
  requires std::is_trivially_copyable_v<T>
GRADWIRE_COLD std::vector<T> swap_values(Wire& wire, std::span<const int> ranks, int own_rank, const T& value,
                                         Deadline& deadline) {
  std::vector<T> values(ranks.size(), value);
  std::vector<Send> sends;
  std::vector<Receive> receives;
  for (std::size_t i = 0; i < ranks.size(); ++i) {
    if (ranks[i] == own_rank) continue;
    sends.push_back({ranks[i], std::as_bytes(std::span(&value, 1))});
    receives.push_back({ranks[i], std::as_writable_bytes(std::span(&values[i], 1))});
  }
  wire.transfer(Lane::collective, sends, receives, deadline);
  return values;
}

/// The heaps of the ranks on this host, all mapped into this process.
class Neighbours {
 public:
  /// All `ranks` call this together. Unless it works for every one, all get nothing, and a warning says why.
  /// `network` names what `wire` runs on.
  GRADWIRE_COLD static std::shared_ptr<Neighbours> meet(Wire& wire, std::span<const int> ranks, int own_rank,
                                                        const WaitPolicy& wait_policy,
                                                        std::string_view network) {
    Deadline deadline(wait_policy, own_rank, "the start of shared memory");
    std::shared_ptr<Neighbours> met;
    std::string obstacle;
    bool first_to_fail = false;
    const auto all_manage = [&](FunctionRef<void()> step) {
      try {
        step();
      } catch (const Error&) {
        obstacle = cause_of(std::current_exception());
      }
      const std::vector<int> failed = swap_values(wire, ranks, own_rank, obstacle.empty() ? 0 : 1, deadline);
      const auto first = static_cast<std::size_t>(std::ranges::find(failed, 1) - failed.begin());
      first_to_fail = first < ranks.size() && ranks[first] == own_rank;
      return first == ranks.size();
    };
    if (all_manage([&] { met = std::make_shared<Neighbours>(own_rank, ranks.size()); })) {
      const std::vector<HeapAddress> heaps =
          swap_values(wire, ranks, own_rank, met->own_.address(), deadline);
      if (all_manage([&] { met->map(ranks, heaps); })) return met;
    }
    if (!obstacle.empty()) {
      wait_policy.warn(own_rank,
                       text("the ranks on the host of rank ", own_rank, " use ", network,
                            " messages, which are slower than shared memory: ", obstacle),
                       first_to_fail);
    }
    return nullptr;
  }

  GRADWIRE_COLD Neighbours(int own_rank, std::size_t ranks) : own_rank_(own_rank), own_(ranks) {}

  [[nodiscard]] const Heap& heap() const { return own_; }

  [[nodiscard]] std::byte* at(int rank, std::size_t offset) const {
    return rank == own_rank_ ? own_.at(offset) : others_.at(rank).bytes().data() + offset;
  }

  /// The memory keeps `neighbours` alive.
  GRADWIRE_COLD static std::shared_ptr<std::byte> allocate(const std::shared_ptr<Neighbours>& neighbours,
                                                           std::size_t bytes) {
    const std::size_t offset = neighbours->own_.reserve(bytes);
    return {neighbours->own_.at(offset), [=](std::byte* /*memory*/) { neighbours->own_.release(offset); }};
  }

  /// Returns the offset of a new board. Others may use it for longer than this rank, so it is freed only
  /// when a later call finds it deserted.
  GRADWIRE_COLD std::size_t set_up_board(std::size_t ranks) {
    const std::scoped_lock lock(mutex_);
    for (auto entry = boards_.begin(); entry != boards_.end();) {
      const bool deserted = entry->second.deserted();
      if (deserted) own_.release(entry->first);
      entry = deserted ? boards_.erase(entry) : std::next(entry);
    }
    const std::size_t offset = own_.reserve(Board::bytes_for(ranks));
    Board::set_up(own_.at(offset), ranks);
    boards_.emplace(offset, Board(own_.at(offset), ranks));
    return offset;
  }

 private:
  void map(std::span<const int> ranks, std::span<const HeapAddress> heaps) {
    for (std::size_t i = 0; i < ranks.size(); ++i) {
      if (ranks[i] != own_rank_) others_.try_emplace(ranks[i], heaps[i]);
    }
  }

  int own_rank_;
  Heap own_;
  std::map<int, MappedFile> others_;
  std::mutex mutex_;
  std::map<std::size_t, Board> boards_;  ///< In this rank's heap, by offset.
};

}  // namespace gradwire::detail
