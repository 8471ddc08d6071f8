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

class MpiWire final : public Wire {
 public:
  MpiWire(std::shared_ptr<MpiWorld> world, int id, std::span<const int> members)
      : world_(std::move(world)), id_(id) {
    for (const int member : members) {
      if (member != world_->rank()) peers_.push_back(member);
    }
  }

  void transfer(Lane lane, std::span<const Send> sends, std::span<const Receive> receives,
                Deadline& deadline) override {
    MPI_Comm comm = world_->comm();
    // MPI fetches a long message from the sender's memory, which a sender that gave up may have freed.
    const bool fetches = std::ranges::any_of(
        receives, [](const Receive& in) { return in.bytes.size() > short_message_bytes; });
    if (fetches) heed_failure(deadline);
    pending_.clear();
    try {
      for (const Receive& receive : receives) post(MPI_Irecv, receive.bytes, receive.peer, lane, comm);
      for (const Send& send : sends) post(MPI_Isend, send.bytes, send.peer, lane, comm);
      for (Pending& piece : pending_) {
        for (deadline.renew(); !done(piece);) idle(piece.peer, deadline);
      }
    } catch (...) {
      withdraw();
      throw;
    }
    if (fetches) heed_failure(deadline);
  }

  int probe(Lane lane, std::span<const int> peers, Deadline& deadline) override {
    for (;; idle(Deadline::any_rank, deadline)) {
      for (const int peer : peers) {
        int found = 0;
        check_mpi(MPI_Iprobe(peer, tag(lane), world_->comm(), &found, MPI_STATUS_IGNORE), "MPI_Iprobe");
        if (found != 0) return peer;
      }
    }
  }

  void heed_failure(const Deadline& deadline) override {
    if (const auto cause = world_->notices().failure_of(id_)) deadline.abandon(*cause);
  }

  void fail(const std::string& cause) override { world_->fail(peers_, id_, cause); }

 private:
  /// MPI counts in `int`, and each piece that ends shows that the peer is alive.
  static constexpr std::size_t piece_bytes = 4 << 20;
  /// A goodbye can overtake data, so it counts only when nothing has come for this long.
  static constexpr Seconds grace{0.25};

  struct Pending {
    MPI_Request request = MPI_REQUEST_NULL;
    int peer = 0;
    bool receives = true;
  };

  [[nodiscard]] int tag(Lane lane) const {
    return MpiNotices::tag + 1 + id_ * lane_count + static_cast<int>(lane);
  }

  template <class Start, class Byte>
  void post(Start start, std::span<Byte> bytes, int peer, Lane lane, MPI_Comm comm) {
    for (std::size_t at = 0; at < bytes.size(); at += piece_bytes) {
      const auto length = static_cast<int>(std::min(piece_bytes, bytes.size() - at));
      Pending& piece = pending_.emplace_back(Pending{MPI_REQUEST_NULL, peer, !std::is_const_v<Byte>});
      check(start(&bytes[at], length, MPI_BYTE, peer, tag(lane), comm, &piece.request), peer);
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

  void idle(int peer, Deadline& deadline) {
    const Seconds waited = deadline.waited();
    if (waited > Seconds(1e-3)) heed_failure(deadline);
    if (waited > grace) {
      const auto ended = [&](int other) { return world_->notices().ending_of(other).has_value(); };
      const bool hopeless = peer == Deadline::any_rank ? std::ranges::all_of(peers_, ended) : ended(peer);
      if (hopeless)
        deadline.abandon(
            world_->notices().ending_of(peer == Deadline::any_rank ? peers_.front() : peer).value_or(""));
    }
    deadline.wait_for(peer);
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
  }

  std::shared_ptr<MpiWorld> world_;
  int id_;
  std::vector<int> peers_;
  std::vector<Pending> pending_;
};

class MpiLink final : public Link {
 public:
  explicit MpiLink(std::shared_ptr<MpiWorld> world) : world_(std::move(world)) {}

  [[nodiscard]] int rank() const override { return world_->rank(); }
  [[nodiscard]] int size() const override { return world_->size(); }
  [[nodiscard]] int host_of(int rank) const override { return world_->host_of(rank); }

  std::unique_ptr<Wire> open(int id, std::span<const int> members) override {
    return std::make_unique<MpiWire>(world_, id, members);
  }

 private:
  std::shared_ptr<MpiWorld> world_;
};

}  // namespace gradwire::detail
