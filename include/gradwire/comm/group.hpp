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

/// The ranks of one channel, numbered from 0, and the round of messages that this rank is putting together.
/// Algorithms list a round with `send` and `receive`, then run it with `transfer`, `start` or `borrow`.
class Group {
 public:
  /// `members` lists ranks of the world, this one among them.
  GRADWIRE_COLD Group(std::vector<int> members, int own_world_rank, std::unique_ptr<Wire> wire,
                      const Memory& memory, Deadline& deadline)
      : members_(std::move(members)),
        rank_(rank_of(own_world_rank)),
        wire_(std::move(wire)),
        memory_(&memory),
        deadline_(&deadline) {
    sends_.reserve(members_.size());
    receives_.reserve(members_.size());
  }

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return static_cast<int>(members_.size()); }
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
  [[nodiscard]] Reach reach() const { return wire_->reach(); }
  Wire& wire() { return *wire_; }
  Deadline& deadline() { return *deadline_; }

  // An empty message is no message: both sides know its length.

  void send(int to, std::span<const std::byte> bytes) {
    if (!bytes.empty()) sends_.push_back({world_rank(to), bytes});
    count_sent(bytes.size());
  }

  /// For a route whose library does the sending.
  void count_sent(std::size_t bytes) {
    bytes_sent_ += bytes;
    messages_sent_ += bytes > 0 ? 1 : 0;
  }

  void receive(int from, std::span<std::byte> bytes) {
    if (!bytes.empty()) receives_.push_back({world_rank(from), bytes});
  }

  void transfer(Lane lane = Lane::collective) {
    deadline_->renew();
    if (!sends_.empty() || !receives_.empty()) wire_->transfer(lane, sends_, receives_, *deadline_);
    clear();
  }

  /// See `Wire::start`.
  Ticket start() {
    deadline_->renew();
    const bool idle = sends_.empty() && receives_.empty();
    const Ticket ticket = idle ? 0 : wire_->start(Lane::collective, sends_, receives_, *deadline_);
    clear();
    return ticket;
  }
  void finish(Ticket ticket) {
    wire_->finish(ticket, *deadline_);
    deadline_->renew();
  }

  /// `use` gets the messages in the order of the `receive` calls, wherever they lie. See `Wire::borrow`.
  void borrow(FunctionRef<void(std::span<const Receive>)> use) {
    deadline_->renew();
    if (!sends_.empty() || !receives_.empty()) {
      wire_->borrow(Lane::collective, sends_, receives_, *deadline_, [&] {
        if (!receives_.empty()) use(receives_);
      });
    }
    clear();
  }

 private:
  /// Ends a round. Ranks that have heard of its wait hear that it is over.
  void clear() {
    deadline_->renew();
    sends_.clear();
    receives_.clear();
  }

  std::vector<int> members_;
  int rank_;
  std::unique_ptr<Wire> wire_;
  const Memory* memory_;
  Deadline* deadline_;
  std::vector<Send> sends_;
  std::vector<Receive> receives_;
  std::uint64_t bytes_sent_ = 0;
  std::uint64_t messages_sent_ = 0;
};

}  // namespace gradwire::detail
