#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "gradwire/comm/link.hpp"
#include "gradwire/comm/memory.hpp"

namespace gradwire::detail {

class Group;

/// A chunk of work that waits for rounds of messages, and how far it has come. A `Scheduler` runs it.
struct Task {
  // These three mean what the task's operation makes of them.
  std::size_t item = 0, chunk = 0;
  int stage = 0;
  bool in_lane = false;  ///< Each of its turns may run in `Memory::in_lane`.

  std::span<std::byte> room{};
  bool gathers = false;      ///< A collective of two halves is in its second.
  int round = 0;             ///< Within a half.
  Group* awaited = nullptr;  ///< Whose round it waits for, or has just waited for.
  Ticket ticket = 0;

  /// Whether it is back from a wait, so that the work before that wait is done already.
  [[nodiscard]] bool resumed() const { return awaited != nullptr; }

  /// Calls `run` for each of `count` rounds, from the one that is due, until one has to wait.
  bool run_rounds(int count, FunctionRef<bool(int)> run) {
    for (; round < count; ++round) {
      if (!run(round)) return false;
    }
    round = 0;
    return true;
  }
};

/// The ranks of one channel, numbered from 0, and the round of messages that this rank is putting together.
/// Algorithms list a round with `send` and `receive`, then run it in one of the ways below.
class Group {
 public:
  /// `members` lists ranks of the world, this one among them.
  GRADWIRE_COLD Group(std::vector<int> members, int own_world_rank, std::unique_ptr<Wire> wire,
                      const Memory& memory, Deadline& deadline)
      : members_(std::move(members)),
        rank_(rank_of(own_world_rank)),
        wire_(std::move(wire)),
        reach_(wire_->reach()),
        memory_(&memory),
        deadline_(&deadline) {
    sends_.reserve(members_.size());
    receives_.reserve(members_.size());
  }

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return static_cast<int>(members_.size()); }
  [[nodiscard]] std::size_t peers() const { return members_.size() - 1; }
  /// The rank that is `distance` places after this one, in a circle.
  [[nodiscard]] int after(int distance) const { return ((rank_ + distance) % size() + size()) % size(); }

  [[nodiscard]] int world_rank(int rank) const { return members_[static_cast<std::size_t>(rank)]; }
  [[nodiscard]] int rank_of(int world_rank) const {
    return static_cast<int>(std::find(members_.begin(), members_.end(), world_rank) - members_.begin());
  }

  [[nodiscard]] const std::vector<int>& members() const { return members_; }
  [[nodiscard]] const Memory& memory() const { return *memory_; }
  [[nodiscard]] std::uint64_t bytes_sent() const { return bytes_sent_; }
  [[nodiscard]] std::uint64_t messages_sent() const { return messages_sent_; }
  [[nodiscard]] Reach reach() const { return reach_; }
  [[nodiscard]] Wire& wire() const { return *wire_; }
  Deadline& deadline() { return *deadline_; }

  // An empty message is no message: both sides know its length.

  void send(int to, std::span<const std::byte> bytes) {
    if (!bytes.empty()) sends_.push_back({world_rank(to), bytes});
  }

  /// For a route whose library does the sending.
  void count_sent(std::size_t bytes) {
    bytes_sent_ += bytes;
    messages_sent_ += bytes > 0 ? 1 : 0;
  }

  void receive(int from, std::span<std::byte> bytes) {
    if (!bytes.empty()) receives_.push_back({world_rank(from), bytes});
  }

  [[gnu::noinline]] void transfer(Lane lane = Lane::collective) {
    begin_round();
    if (!sends_.empty() || !receives_.empty()) wire_->transfer(lane, sends_, receives_, *deadline_);
    clear();
  }

  /// See `Wire::start`.
  [[gnu::noinline]] Ticket start() {
    begin_round();
    const Ticket ticket = wire_->start(sends_, receives_, *deadline_);
    clear();
    return ticket;
  }
  void finish(Ticket ticket) {
    wire_->finish(ticket, *deadline_);
    deadline_->renew();
  }

  /// `use` gets the messages in the order of the `receive` calls, wherever they lie. See `Wire::borrow`.
  void borrow(FunctionRef<void(std::span<const Receive>)> use) {
    begin_round();
    if (!sends_.empty() || !receives_.empty()) {
      wire_->borrow(Lane::collective, sends_, receives_, *deadline_, [&] {
        if (!receives_.empty()) use(receives_);
      });
    }
    clear();
  }

  /// Runs the round as a part of `task`, and returns whether it has ended. Over a network that takes two
  /// calls, for each of which the round is listed: the first starts it, and the second follows the task's
  /// wait.
  bool run_round(Task& task) {
    if (reach() != Reach::network) {
      transfer();
    } else if (std::exchange(task.awaited, nullptr) != nullptr) {
      clear();
    } else {
      task.ticket = start();
      task.awaited = this;
    }
    return !task.resumed();
  }

  /// The same, and at its end `use` gets the messages as from `borrow`.
  bool run_round(Task& task, FunctionRef<void(std::span<const Receive>)> use) {
    if (reach() != Reach::network) {
      borrow(use);
      return true;
    }
    if (task.resumed() && !receives_.empty()) use(receives_);
    return run_round(task);
  }

 private:
  void begin_round() {
    deadline_->renew();
    for (const Send& send : sends_) count_sent(send.bytes.size());
  }

  /// Ends a round. Ranks that have heard of its wait hear that it is over.
  void clear() {
    deadline_->renew();
    sends_.clear();
    receives_.clear();
  }

  std::vector<int> members_;
  int rank_;
  std::unique_ptr<Wire> wire_;
  Reach reach_;
  const Memory* memory_;
  Deadline* deadline_;
  std::vector<Send> sends_;
  std::vector<Receive> receives_;
  std::uint64_t bytes_sent_ = 0;
  std::uint64_t messages_sent_ = 0;
};

}  // namespace gradwire::detail
