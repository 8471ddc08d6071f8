#pragma once

#include <mpi.h>

#include <algorithm>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "gradwire/comm/network_wire.hpp"
#include "gradwire/comm/transport/mpi/message_queue.hpp"
#include "gradwire/comm/transport/mpi/world.hpp"
#include "gradwire/core/range.hpp"

namespace gradwire::detail {

/// A channel's messages as MPI's own.
class MessageWire final : public NetworkWire {
 public:
  GRADWIRE_COLD MessageWire(std::shared_ptr<MpiWorld> world, int id, std::span<const int> members)
      : world_(std::move(world)), id_(id), peers_(members.begin(), members.end()) {
    std::erase(peers_, world_->rank());
    std::ranges::sort(peers_);
    for (const int peer : peers_) {
      outgoing_.emplace_back(peer, long_piece_bytes());
      incoming_.emplace_back(peer, long_piece_bytes());
    }
  }

  MessageWire(const MessageWire&) = delete;
  MessageWire& operator=(const MessageWire&) = delete;
  ~MessageWire() override { withdraw(); }

  Ticket enqueue(Lane lane, std::span<const Send> sends, std::span<const Receive> receives) override try {
    MPI_Comm comm = world_->comm();
    const std::size_t piece = piece_bytes(lane);
    ++started_;
    // Sends come first. A receive lets the peer's data flow, and over TCP the peer's leave to send this
    // rank's would then queue behind that data, so that the two directions take turns.
    for (const Send& send : sends)
      outgoing_[seat_of(send.peer)].add(send.bytes, piece, tag(lane), started_, comm);
    for (const Receive& in : receives)
      incoming_[seat_of(in.peer)].add(in.bytes, piece, tag(lane), started_, comm);
    // MPI works only inside its calls, so earlier transfers would stand still while the caller computes.
    if (started_ > finished_ + 1) advance_queues();
    return started_;
  } catch (...) {
    withdraw();
    throw;
  }

  bool progress() override try {
    if (started_ == finished_) return false;
    advance_queues();
    return first_late(started_).has_value();
  } catch (...) {
    withdraw();
    throw;
  }

  void finish(Ticket ticket, Deadline& deadline) override try {
    if (ticket <= finished_) return;
    for (deadline.renew(); const std::optional<int> late = first_late(ticket);)
      advance_queues() ? deadline.renew() : idle(*late, deadline);
    finished_ = ticket;
  } catch (...) {
    withdraw();
    throw;
  }

  [[nodiscard]] bool has_mail(Lane lane, int peer) override {
    int found = 0;
    check_mpi(MPI_Iprobe(peer, tag(lane), world_->comm(), &found, MPI_STATUS_IGNORE), "MPI_Iprobe");
    return found != 0;
  }

  GRADWIRE_COLD void add_absent(std::vector<int>& ranks) override {
    for (auto& queue : incoming_) {
      queue.advance(world_->comm());  // The wait may be on shared memory, which does not move these.
      if (queue.owes(started_)) ranks.push_back(queue.peer());
    }
  }

  std::optional<std::string> news_of(int peer) override {
    progress();
    std::optional<std::string> ending = world_->notices().ending_of(peer);
    const std::optional<std::string> failure = world_->notices().failure_of(id_);
    return failure ? failure : ending;
  }

  void idle(int peer, Deadline& deadline) override {
    const Seconds waited = deadline.waited();
    if (waited > Seconds(1e-3)) heed_failure(deadline);
    const auto ended = [&](int other) { return world_->notices().ending_of(other).has_value(); };
    const bool any = peer == Deadline::any_rank;
    if (waited <= Seconds(1e-3) || !(any ? std::ranges::all_of(peers_, ended) : ended(peer))) {
      hopeful_at_ = waited;
    } else if (waited - hopeful_at_ > grace) {
      deadline.abandon(world_->notices().ending_of(any ? peers_.front() : peer).value_or(""));
    }
    deadline.wait_for(peer);
  }

  void require_open() const override { world_->require_open(); }

  void heed_failure(const Deadline& deadline) override {
    if (const auto cause = world_->notices().failure_of(id_)) deadline.abandon(*cause);
  }

  /// Messages that are under way get a moment to end, so that their buffers can be freed.
  GRADWIRE_COLD void withdraw() override {
    const bool open = world_->is_open();
    if (open) {
      RunningClock clock(grace);
      for_each_queue([](auto& queue) { queue.cancel(); });
      for_each_queue([&](auto& queue) {
        while (!queue.drained() && clock.now() < grace) std::this_thread::yield();
      });
    }
    for_each_queue([&](auto& queue) { queue.abandon(open); });
    finished_ = started_;
  }

  void fail(const std::string& cause) override {
    world_->fail(peers_, id_, cause);
    withdraw();
  }

 private:
  /// MPI libraries send a message of up to this length at once. Before a longer one they ask the receiver.
  /// That costs a round trip, and on a slow link the answer waits behind the receiver's own data. On a fast
  /// one, short pieces cost the processor more than that.
  static constexpr std::size_t eager_bytes = 8000;

  /// A goodbye can overtake data, so it counts only when nothing has come for this long after it.
  static constexpr Seconds grace{0.25};

  /// With many peers the pieces are shorter, so that all buffers together stay small.
  [[nodiscard]] std::size_t long_piece_bytes() const {
    return round_up(
        std::clamp<std::size_t>((2 << 20) / std::max<std::size_t>(peers_.size(), 1), 64 << 10, 1 << 20),
        cache_line);
  }

  /// Only in a collective does the receiver send data of its own meanwhile.
  [[nodiscard]] std::size_t piece_bytes(Lane lane) const {
    const bool asking_is_dear = lane == Lane::collective ? world_->has_slow_link() : world_->has_delay();
    return asking_is_dear ? eager_bytes : long_piece_bytes();
  }

  [[nodiscard]] int tag(Lane lane) const {
    return MpiNotices::tag + 1 + id_ * lane_count + static_cast<int>(lane);
  }

  [[nodiscard]] std::size_t seat_of(int peer) const {
    return static_cast<std::size_t>(std::ranges::lower_bound(peers_, peer) - peers_.begin());
  }

  template <class Use>
  void for_each_queue(Use use) {
    for (auto& queue : outgoing_) use(queue);
    for (auto& queue : incoming_) use(queue);
  }

  /// All queues move together, since a peer may need a later piece of one before it serves another. Returns
  /// whether any has moved.
  bool advance_queues() {
    MPI_Comm comm = world_->comm();
    bool moved = false;
    for_each_queue([&](auto& queue) { moved = queue.advance(comm) || moved; });
    return moved;
  }

  [[nodiscard]] std::optional<int> first_late(Ticket ticket) {
    std::optional<int> late;
    for_each_queue([&](const auto& queue) {
      if (!late && queue.owes(ticket)) late = queue.peer();
    });
    return late;
  }

  std::shared_ptr<MpiWorld> world_;
  int id_;
  std::vector<int> peers_;
  std::vector<MessageQueue<const std::byte>> outgoing_;  ///< In the order of the peers.
  std::vector<MessageQueue<std::byte>> incoming_;
  Ticket started_ = 0, finished_ = 0;
  Seconds hopeful_at_{};  ///< The last moment of this wait at which no goodbye had been heard.
};

}  // namespace gradwire::detail
