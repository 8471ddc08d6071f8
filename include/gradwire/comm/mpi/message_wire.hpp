#pragma once

#include <mpi.h>

#include <algorithm>
#include <chrono>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "gradwire/comm/link.hpp"
#include "gradwire/comm/mpi/world.hpp"

namespace gradwire::detail {

/// A channel's messages as MPI's own.
class MessageWire final : public Wire {
 public:
  GRADWIRE_COLD MessageWire(std::shared_ptr<MpiWorld> world, int id, std::span<const int> members)
      : world_(std::move(world)), id_(id), peers_(members.begin(), members.end()) {
    std::erase(peers_, world_->rank());
  }

  void transfer(Lane lane, std::span<const Send> sends, std::span<const Receive> receives,
                Deadline& deadline) override {
    finish(start(lane, sends, receives, deadline), deadline);
  }

  Ticket start(Lane lane, std::span<const Send> sends, std::span<const Receive> receives,
               Deadline& deadline) override try {
    MPI_Comm comm = world_->comm();
    // MPI fetches a long message from the sender's memory, which a sender that gave up may have freed.
    const auto is_long = [](const Receive& in) { return in.bytes.size() > short_message_bytes; };
    if (std::ranges::any_of(receives, is_long)) heed_failure(deadline);
    // Sends come first. A receive lets the peer's data flow, and over TCP the peer's leave to send this
    // rank's would then queue behind that data, so that the two directions take turns.
    for (const Send& send : sends) post(MPI_Isend, send.bytes, send.peer, lane, comm);
    for (const Receive& receive : receives) post(MPI_Irecv, receive.bytes, receive.peer, lane, comm);
    return finished_ + pending_.size();
  } catch (...) {
    withdraw();
    throw;
  }

  void finish(Ticket ticket, Deadline& deadline) override try {
    if (ticket <= finished_) return;
    const std::span<Pending> due = std::span(pending_).first(ticket - finished_);
    bool fetched = false;
    for (Pending& piece : due) {
      for (deadline.renew(); !done(piece);) idle(piece.peer, deadline);
      fetched = fetched || piece.fetches;
    }
    pending_.erase(pending_.begin(), pending_.begin() + std::ssize(due));
    finished_ = ticket;
    if (fetched) heed_failure(deadline);
  } catch (...) {
    withdraw();
    throw;
  }

  int probe(Lane lane, std::span<const int> peers, Deadline& deadline) override {
    for (;; idle(Deadline::any_rank, deadline)) {
      for (const int peer : peers) {
        if (has_mail(lane, peer)) return peer;
      }
    }
  }

  [[nodiscard]] bool has_mail(Lane lane, int peer) const {
    int found = 0;
    check_mpi(MPI_Iprobe(peer, tag(lane), world_->comm(), &found, MPI_STATUS_IGNORE), "MPI_Iprobe");
    return found != 0;
  }

  GRADWIRE_COLD void add_absent(std::vector<int>& ranks) override {
    for (Pending& piece : pending_) {
      if (piece.receives && !done(piece)) ranks.push_back(piece.peer);
    }
  }

  /// Lets a moment pass in a wait for `peer`, unless there is news that makes the wait hopeless.
  void idle(int peer, Deadline& deadline) {
    const Seconds waited = deadline.waited();
    if (waited > Seconds(1e-3)) heed_failure(deadline);
    if (waited > grace) {
      const auto ended = [&](int other) { return world_->notices().ending_of(other, grace).has_value(); };
      const bool hopeless = peer == Deadline::any_rank ? std::ranges::all_of(peers_, ended) : ended(peer);
      if (hopeless)
        deadline.abandon(
            world_->notices().ending_of(peer == Deadline::any_rank ? peers_.front() : peer).value_or(""));
    }
    deadline.wait_for(peer);
  }

  void heed_failure(const Deadline& deadline) override {
    if (const auto cause = world_->notices().failure_of(id_)) deadline.abandon(*cause);
  }

  void fail(const std::string& cause) override {
    world_->fail(peers_, id_, cause);
    withdraw();
  }

 private:
  /// MPI counts in `int`, and each piece that ends shows that the peer is alive.
  static constexpr std::size_t piece_bytes = 4 << 20;
  /// A goodbye can overtake data, so it counts only when nothing has come for this long after it.
  static constexpr Seconds grace{0.25};

  struct Pending {
    MPI_Request request = MPI_REQUEST_NULL;
    int peer = 0;
    bool receives = true;
    bool fetches = false;
  };

  [[nodiscard]] int tag(Lane lane) const {
    return MpiNotices::tag + 1 + id_ * lane_count + static_cast<int>(lane);
  }

  template <class Begin, class Byte>
  void post(Begin begin, std::span<Byte> bytes, int peer, Lane lane, MPI_Comm comm) {
    for (std::size_t at = 0; at < bytes.size(); at += piece_bytes) {
      const auto length = static_cast<int>(std::min(piece_bytes, bytes.size() - at));
      constexpr bool receives = !std::is_const_v<Byte>;
      Pending& piece = pending_.emplace_back(
          Pending{MPI_REQUEST_NULL, peer, receives, receives && bytes.size() > short_message_bytes});
      check(begin(&bytes[at], length, MPI_BYTE, peer, tag(lane), comm, &piece.request), peer);
    }
  }

  static void check(int code, int peer) {
    if (code != MPI_SUCCESS) check_mpi(code, text("a message to or from rank ", peer));
  }

  static bool done(Pending& piece) {
    int finished = 0;
    check(MPI_Test(&piece.request, &finished, MPI_STATUS_IGNORE), piece.peer);
    return finished != 0;
  }

  /// Gets the caller's memory back from MPI. Receives are cancelled. MPI cannot cancel a send, or a receive
  /// that has begun, so those get a moment to end; a peer that comes later hears of the failure first.
  void withdraw() {
    for (Pending& piece : pending_) {
      if (piece.receives && piece.request != MPI_REQUEST_NULL) MPI_Cancel(&piece.request);
    }
    const auto until = std::chrono::steady_clock::now() + grace;
    for (Pending& piece : pending_) {
      int finished = 0;
      while (MPI_Test(&piece.request, &finished, MPI_STATUS_IGNORE) == MPI_SUCCESS && finished == 0 &&
             std::chrono::steady_clock::now() < until) {
        std::this_thread::yield();
      }
      if (piece.request != MPI_REQUEST_NULL) MPI_Request_free(&piece.request);
    }
    finished_ += pending_.size();
    pending_.clear();
  }

  std::shared_ptr<MpiWorld> world_;
  int id_;
  std::vector<int> peers_;
  std::vector<Pending> pending_;
  Ticket finished_ = 0;  ///< Counts pieces.
};

}  // namespace gradwire::detail
