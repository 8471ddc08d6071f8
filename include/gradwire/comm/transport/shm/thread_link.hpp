#pragma once

// Ranks as threads of one process, which read each other's memory.

#include <algorithm>
#include <bit>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "gradwire/comm/transport/shm/board_wire.hpp"
#include "gradwire/core/algorithms.hpp"

namespace gradwire::detail {

/// What all ranks of one `run_threads` share.
class Hub {
 public:
  GRADWIRE_COLD explicit Hub(int ranks) : endings_(static_cast<std::size_t>(ranks)) {}

  [[nodiscard]] int size() const { return static_cast<int>(endings_.size()); }

  /// Says why a rank will send nothing more.
  Notice& ending(int rank) { return endings_[static_cast<std::size_t>(rank)]; }

  WaitTable& waits() { return waits_; }

  /// The groups of a `split` have one id, and are told apart by a member.
  GRADWIRE_COLD Board board(int id, std::span<const int> members) {
    const std::scoped_lock lock(mutex_);
    Entry* vacant = nullptr;
    for (Entry& entry : boards_) {
      if (entry.id == id && entry.first_member == members.front()) return entry.board;
      if (entry.board.deserted()) vacant = &entry;
    }
    std::shared_ptr<std::byte> memory = allocate_lines(Board::bytes_for(members.size()));
    Board::set_up(memory.get(), members.size());
    const Entry entry{id, members.front(), Board(memory.get(), members.size()), std::move(memory)};
    return (vacant != nullptr ? *vacant = entry : boards_.emplace_back(entry)).board;
  }

 private:
  struct Entry {
    int id;
    int first_member;
    Board board;
    std::shared_ptr<std::byte> memory;
  };

  std::vector<Notice> endings_;
  WaitTable waits_;
  std::mutex mutex_;
  std::vector<Entry> boards_;
};

/// The hub comes first, so that it outlives the wire's use of its board.
struct HubMember {
  std::shared_ptr<Hub> hub;
};

class ThreadWire final : private HubMember, public BoardWire {
 public:
  GRADWIRE_COLD ThreadWire(const std::shared_ptr<Hub>& shared, int id, std::span<const int> members, int rank)
      : HubMember{shared},
        BoardWire(shared->board(id, members), members, rank, shared->size(),
                  {.piece_bytes = SIZE_MAX / 4, .wait_for_readers = Seconds::max()}) {}

  int probe(Lane lane, std::span<const int> peers, Deadline& deadline) override {
    for (;; deadline.wait_for(Deadline::any_rank)) {
      const bool all_ended = all_of(peers, [&](int peer) { return hub->ending(peer).posted(); });
      for (const int peer : peers) {
        if (has_mail(lane, peer)) return peer;
      }
      heed_failure(deadline);
      if (all_ended) deadline.abandon(hub->ending(peers.front()).news());
    }
  }

  [[nodiscard]] Reach reach() const override { return Reach::process; }

 private:
  Loan lend(std::span<const std::byte> piece, std::size_t /*number*/) override {
    return std::bit_cast<Loan>(piece.data());
  }
  [[nodiscard]] std::byte* address_of(int /*lender*/, Loan loan) const override {
    return std::bit_cast<std::byte*>(loan);
  }

  std::optional<std::string> news_of(int peer, const Deadline& /*deadline*/) override {
    if (!hub->ending(peer).posted()) return std::nullopt;
    return std::string(hub->ending(peer).news());
  }
};

class ThreadLink final : public Link {
 public:
  ThreadLink(std::shared_ptr<Hub> hub, int rank) : hub_(std::move(hub)), rank_(rank) {}

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return hub_->size(); }
  [[nodiscard]] int host_of(int /*rank*/) const override { return 0; }

  GRADWIRE_COLD std::unique_ptr<Wire> open(int id, std::span<const int> members,
                                           Deadline& /*deadline*/) override {
    return std::make_unique<ThreadWire>(hub_, id, members, rank_);
  }

  void announce(const Wait& wait) override { hub_->waits().update(wait); }
  std::optional<std::vector<Wait>> announced() override { return hub_->waits().all(); }

 private:
  std::shared_ptr<Hub> hub_;
  int rank_;
};

}  // namespace gradwire::detail
