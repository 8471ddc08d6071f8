#pragma once

#include <mpi.h>

#include <atomic>
#include <memory>
#include <string>
#include <vector>

#include "gradwire/comm/link.hpp"
#include "gradwire/comm/mpi/notices.hpp"

namespace gradwire::detail {

/// A duplicate of the user's communicator. Channels are tags on it, and only non-blocking point-to-point
/// calls run over it: those alone can be given up at a deadline, and show which rank is late.
class MpiLink final : public Link, public std::enable_shared_from_this<MpiLink> {
 public:
  MpiLink(MPI_Comm original, const Patience& patience) : patience_(patience) {
    check_mpi(MPI_Comm_rank(original, &rank_), "MPI_Comm_rank");
    Deadline deadline(patience, rank_, "the start of Mpi");
    MPI_Request request = MPI_REQUEST_NULL;
    check_mpi(MPI_Comm_idup(original, &comm_, &request), "MPI_Comm_idup");
    await(request, deadline);
    check_mpi(MPI_Comm_set_errhandler(comm_, MPI_ERRORS_RETURN), "MPI_Comm_set_errhandler");
    notices_ = std::make_unique<MpiNotices>(comm_);
    find_hosts(deadline);
  }

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return static_cast<int>(hosts_.size()); }
  [[nodiscard]] int host_of(int rank) const override { return hosts_[static_cast<std::size_t>(rank)]; }
  std::unique_ptr<Wire> open(int id, std::span<const int> members) override;

  [[nodiscard]] MPI_Comm comm() const {
    if (closed_ || mpi_finalized()) throw Error("the Mpi world has ended. It must outlive all that uses it.");
    return comm_;
  }
  MpiNotices& notices() { return *notices_; }

  void fail(std::span<const int> peers, int channel, const std::string& cause) {
    failed_ = true;
    if (!cause.empty() && !closed_ && !mpi_finalized()) notices_->tell(peers, channel, cause);
  }

  /// Says goodbye, and returns whether all ranks ended in order, so that MPI can be finalized. Otherwise
  /// the communicator is left as it is: messages may be in flight, and a new one could inherit them.
  bool close(bool unwinding) {
    closed_ = true;
    if (mpi_finalized()) return false;
    std::vector<int> peers;
    for (int peer = 0; peer < size(); ++peer) {
      if (peer != rank_) peers.push_back(peer);
    }
    const bool orderly = !unwinding && !failed_;
    notices_->tell(peers, orderly ? MpiNotices::leaving : MpiNotices::dying,
                   text("rank ", rank_, orderly ? " has already ended its Mpi world. Make the same calls on every rank."
                                                : " ended its Mpi world after an error."));
    const bool agreed = orderly && all_leave(peers);
    if (agreed) MPI_Comm_free(&comm_);
    notices_->abandon();
    return agreed;
  }

 private:
  static void await(MPI_Request& request, Deadline& deadline) {
    for (int done = 0;; deadline.wait_for(Deadline::any_rank)) {
      check_mpi(MPI_Test(&request, &done, MPI_STATUS_IGNORE), "MPI_Test");
      if (done != 0) return;
    }
  }

  /// A host is known by its lowest rank. The split has no form that can time out, but every rank has just
  /// finished the duplication.
  void find_hosts(Deadline& deadline) {
    int size = 0;
    check_mpi(MPI_Comm_size(comm_, &size), "MPI_Comm_size");
    MPI_Comm host = MPI_COMM_NULL;
    check_mpi(MPI_Comm_split_type(comm_, MPI_COMM_TYPE_SHARED, rank_, MPI_INFO_NULL, &host), "MPI_Comm_split_type");
    hosts_.assign(static_cast<std::size_t>(size), rank_);
    MPI_Request request = MPI_REQUEST_NULL;
    check_mpi(MPI_Ibcast(&hosts_[static_cast<std::size_t>(rank_)], 1, MPI_INT, 0, host, &request), "MPI_Ibcast");
    await(request, deadline);
    check_mpi(MPI_Comm_free(&host), "MPI_Comm_free");
    check_mpi(MPI_Iallgather(MPI_IN_PLACE, 0, MPI_INT, hosts_.data(), 1, MPI_INT, comm_, &request), "MPI_Iallgather");
    await(request, deadline);
  }

  /// If a rank has failed, this one lingers, so that the job ends with that rank's message and exit status.
  bool all_leave(std::span<const int> peers) try {
    Deadline deadline(patience_, rank_, "the end of Mpi");
    for (const int peer : peers) {
      while (!notices_->ending_of(peer)) deadline.wait_for(peer);
    }
    while (!notices_->flushed()) deadline.wait_for(Deadline::any_rank);
    if (!notices_->any_failure()) return true;
    for (deadline.renew(); deadline.waited() < std::min(Seconds(2), patience_.timeout / 4);) deadline.wait_for(Deadline::any_rank);
    return false;
  } catch (const Error& error) {
    if (patience_.log) patience_.log(error.what());
    return false;
  }

  Patience patience_;
  MPI_Comm comm_ = MPI_COMM_NULL;
  int rank_ = 0;
  std::vector<int> hosts_;
  std::unique_ptr<MpiNotices> notices_;
  std::atomic<bool> failed_ = false;
  std::atomic<bool> closed_ = false;
};

class MpiWire final : public Wire {
 public:
  MpiWire(std::shared_ptr<MpiLink> link, int id, std::span<const int> members) : link_(std::move(link)), id_(id) {
    for (const int member : members) {
      if (member != link_->rank()) peers_.push_back(member);
    }
  }

  void transfer(Lane lane, std::span<const Send> sends, std::span<const Receive> receives,
                Deadline& deadline) override {
    MPI_Comm comm = link_->comm();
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
    // A rank that gave up may have freed what MPI has since read from it.
    const auto is_long = [](const Receive& receive) { return receive.bytes.size() > 1024; };
    if (std::ranges::any_of(receives, is_long)) heed_failure(deadline);
  }

  int probe(Lane lane, std::span<const int> peers, Deadline& deadline) override {
    for (;; idle(Deadline::any_rank, deadline)) {
      for (const int peer : peers) {
        int found = 0;
        check_mpi(MPI_Iprobe(peer, tag(lane), link_->comm(), &found, MPI_STATUS_IGNORE), "MPI_Iprobe");
        if (found != 0) return peer;
      }
    }
  }

  void fail(const std::string& cause) override { link_->fail(peers_, id_, cause); }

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

  [[nodiscard]] int tag(Lane lane) const { return MpiNotices::tag + 1 + id_ * lane_count + static_cast<int>(lane); }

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

  void heed_failure(const Deadline& deadline) {
    if (const auto cause = link_->notices().failure_of(id_)) deadline.abandon(*cause);
  }

  void idle(int peer, Deadline& deadline) {
    const Seconds waited = deadline.waited();
    if (waited > Seconds(1e-3)) heed_failure(deadline);
    if (waited > grace) {
      const auto ended = [&](int other) { return link_->notices().ending_of(other).has_value(); };
      const bool hopeless = peer == Deadline::any_rank ? std::ranges::all_of(peers_, ended) : ended(peer);
      if (hopeless) deadline.abandon(link_->notices().ending_of(peer == Deadline::any_rank ? peers_.front() : peer).value_or(""));
    }
    deadline.wait_for(peer);
  }

  /// Takes back the receives, so that MPI does not write to their memory later. MPI cannot cancel a send.
  void withdraw() {
    for (Pending& piece : pending_) {
      if (piece.request == MPI_REQUEST_NULL) continue;
      int finished = 0;
      if (piece.receives) MPI_Cancel(&piece.request);
      MPI_Test(&piece.request, &finished, MPI_STATUS_IGNORE);
      if (piece.request != MPI_REQUEST_NULL) MPI_Request_free(&piece.request);
    }
  }

  std::shared_ptr<MpiLink> link_;
  int id_;
  std::vector<int> peers_;
  std::vector<Pending> pending_;
};

inline std::unique_ptr<Wire> MpiLink::open(int id, std::span<const int> members) {
  return std::make_unique<MpiWire>(shared_from_this(), id, members);
}

}  // namespace gradwire::detail
