#pragma once

#include <fcntl.h>
#include <mpi.h>
#include <sys/stat.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <memory>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "gradwire/comm/posix/after_fork.hpp"
#include "gradwire/comm/transport/mpi/notices.hpp"
#include "gradwire/comm/transport/never_free.hpp"
#include "gradwire/core/function_ref.hpp"

namespace gradwire::detail {

/// MPICH's launcher learns that a rank has died when its socket to that rank closes, so no child may have it.
GRADWIRE_COLD inline std::unique_ptr<AfterFork> keep_launcher_socket_from_children() {
  const std::optional<int> descriptor = count_in("PMI_FD");
  struct stat file {};
  if (!descriptor || fstat(*descriptor, &file) != 0 || !S_ISSOCK(file.st_mode)) return nullptr;
  fcntl(*descriptor, F_SETFD, FD_CLOEXEC);
  return disconnect_after_fork(*descriptor);
}

/// A duplicate of the user's communicator. Channels are tags on it, and after its start only non-blocking
/// point-to-point calls run over it: those alone can be given up at a deadline, and show which rank is late.
class MpiWorld {
 public:
  MpiWorld(MPI_Comm original, const WaitPolicy& wait_policy) : wait_policy_(wait_policy) {
    check_mpi(MPI_Comm_rank(original, &rank_), "MPI_Comm_rank");
    Deadline deadline(wait_policy, rank_, "the start of Mpi");
    auto answers = std::make_unique<Answers>();
    try {
      MPI_Request request = MPI_REQUEST_NULL;
      check_mpi(MPI_Comm_idup(original, &answers->comm, &request), "MPI_Comm_idup");
      await(request, deadline);
      comm_ = answers->comm;
      check_mpi(MPI_Comm_set_errhandler(comm_, MPI_ERRORS_RETURN), "MPI_Comm_set_errhandler");
      find_hosts(answers->hosts, deadline);
      if (std::ranges::count(answers->hosts, answers->hosts[0]) < std::ssize(answers->hosts))
        probe_link(answers->probe, deadline);
    } catch (...) {
      // A collective cannot be cancelled, and writes its answer whenever the late rank comes.
      never_free(std::move(answers));
      throw;
    }
    hosts_ = std::move(answers->hosts);
    notices_ = std::make_unique<MpiNotices>(comm_);
    for (int peer = 0; peer < size(); ++peer) {
      if (peer != rank_) peers_.push_back(peer);
    }
  }

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return static_cast<int>(hosts_.size()); }
  [[nodiscard]] int host_of(int rank) const { return hosts_[static_cast<std::size_t>(rank)]; }
  [[nodiscard]] const std::vector<int>& hosts() const { return hosts_; }

  /// Whether hosts are joined at less than about 3 Gbit/s, or with a round trip of a millisecond. Ranks agree
  /// on it.
  [[nodiscard]] bool has_slow_link() const { return slow_link_; }
  /// Whether it is the round trip that makes the link slow.
  [[nodiscard]] bool has_delay() const { return delay_; }

  /// Whether MPI may be called.
  [[nodiscard]] bool is_open() const { return !closed_ && !forked_ && !mpi_finalized(); }

  void require_open() const {
    if (forked_) throw Error("a child of fork is no rank, and cannot use its parent's Mpi world.");
    if (!is_open()) throw Error("the Mpi world has ended. It must outlive all that uses it.");
  }
  [[nodiscard]] MPI_Comm comm() const {
    require_open();
    return comm_;
  }
  MpiNotices& notices() { return *notices_; }

  void fail(std::span<const int> peers, int channel, const std::string& cause) {
    note_failure();
    if (!cause.empty() && is_open()) notices_->tell(peers, channel, cause);
  }

  void announce(const Wait& wait) {
    if (is_open()) notices_->announce(peers_, wait);
  }

  /// Says goodbye, and returns whether all ranks ended in order, so that MPI can be finalized. Otherwise
  /// the communicator is left as it is: messages may be in flight, and a new one could inherit them.
  bool close(bool unwinding, bool started_mpi) {
    if (unwinding) note_failure();
    closed_ = true;
    launcher_socket_.reset();  // MPI_Finalize closes it.
    if (forked_ || mpi_finalized()) return false;
    const bool orderly = !failed_;
    notices_->tell(peers_, orderly ? MpiNotices::leaving : MpiNotices::dying,
                   text("rank ", rank_,
                        orderly ? " has already ended its Mpi world. Make the same calls on every rank."
                                : " ended its Mpi world after an error."));
    const bool agreed = orderly && all_leave(peers_);
    if (agreed) MPI_Comm_free(&comm_);
    if (!orderly && started_mpi) let_others_exit_first(peers_, unwinding);
    notices_->flushed();
    // Over TCP, MPICH 4.0 hangs in MPI_Finalize if a rank answers a peer's disconnection before it has
    // sent its own (pmodels/mpich#6596). So all ranks stop polling well before the first one finalizes.
    if (agreed && std::ranges::count(hosts_, hosts_[0]) < size())
      std::this_thread::sleep_for(std::chrono::milliseconds(100));
    return agreed;
  }

 private:
  struct Answers {
    MPI_Comm comm = MPI_COMM_NULL;
    std::vector<int> hosts;
    std::vector<double> probe;
  };

  static void await(MPI_Request& request, Deadline& deadline) {
    for (int done = 0;; deadline.wait_for(Deadline::any_rank)) {
      check_mpi(MPI_Test(&request, &done, MPI_STATUS_IGNORE), "MPI_Test");
      if (done != 0) return;
    }
  }

  /// A host is known by its lowest rank. The split has no form that can time out, but every rank has just
  /// finished the duplication.
  void find_hosts(std::vector<int>& hosts, Deadline& deadline) const {
    int size = 0;
    check_mpi(MPI_Comm_size(comm_, &size), "MPI_Comm_size");
    MPI_Comm host = MPI_COMM_NULL;
    check_mpi(MPI_Comm_split_type(comm_, MPI_COMM_TYPE_SHARED, rank_, MPI_INFO_NULL, &host),
              "MPI_Comm_split_type");
    hosts.assign(static_cast<std::size_t>(size), rank_);
    MPI_Request request = MPI_REQUEST_NULL;
    check_mpi(MPI_Ibcast(&hosts[static_cast<std::size_t>(rank_)], 1, MPI_INT, 0, host, &request),
              "MPI_Ibcast");
    await(request, deadline);
    check_mpi(MPI_Comm_free(&host), "MPI_Comm_free");
    check_mpi(MPI_Iallgather(MPI_IN_PLACE, 0, MPI_INT, hosts.data(), 1, MPI_INT, comm_, &request),
              "MPI_Iallgather");
    await(request, deadline);
  }

  /// Times a broadcast of 512 KB and the answer to it, and if that is slow, an empty round trip. Ranks agree
  /// on the shortest time. A busy start can slow a try down, so up to four are made, with pauses between
  /// them.
  void probe_link(std::vector<double>& values, Deadline& deadline) {
    values.assign(64 << 10, 0);
    MPI_Request request = MPI_REQUEST_NULL;
    const auto least_of = [&](Seconds own) {
      values[0] = own.count();
      check_mpi(MPI_Iallreduce(MPI_IN_PLACE, values.data(), 1, MPI_DOUBLE, MPI_MIN, comm_, &request),
                "MPI_Iallreduce");
      await(request, deadline);
      return Seconds(values[0]);
    };
    const auto takes_long = [&](FunctionRef<void()> send) {
      Seconds spent{};
      for (int tries = 0; tries < 4 && spent < Seconds(0.05); ++tries) {
        std::this_thread::sleep_for(tries * Seconds(4e-3));
        least_of({});
        deadline.renew();  // A wait that has grown long sleeps between its polls.
        const auto start = std::chrono::steady_clock::now();
        send();
        least_of({});
        const Seconds time = least_of(std::chrono::steady_clock::now() - start);
        if (time <= Seconds(1.5e-3)) return false;
        spent += time;
      }
      return true;
    };
    slow_link_ = takes_long([&] {
      check_mpi(MPI_Ibcast(values.data(), static_cast<int>(values.size()), MPI_DOUBLE, 0, comm_, &request),
                "MPI_Ibcast");
      await(request, deadline);
    });
    delay_ = slow_link_ && takes_long([&] { least_of({}); });
  }

  /// If a rank has failed, this one lingers, so that the job ends with that rank's message and exit status.
  bool all_leave(std::span<const int> peers) try {
    Deadline deadline(wait_policy_, rank_, "the end of Mpi");
    for (const int peer : peers) {
      while (!notices_->ending_of(peer)) deadline.wait_for(peer);
    }
    while (!notices_->flushed()) deadline.wait_for(Deadline::any_rank);
    if (!notices_->any_failure()) return true;
    for (deadline.renew(); deadline.waited() < longest_linger();) deadline.wait_for(Deadline::any_rank);
    return false;
  } catch (const Error&) {
    wait_policy_.warn(rank_, cause_of(std::current_exception()));
    return false;
  }

  void note_failure() try {
    if (!failed_.exchange(true) && is_open()) second_hand_ = notices_->any_failure();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the error that led here is the one to report
  }

  /// The first process to exit makes the launcher end the others, and may give the job its status. That
  /// should be the one that has the first cause to print, and last of all one that may exit with 0.
  void let_others_exit_first(std::span<const int> peers, bool unwinding) {
    if (peers.empty() || (unwinding && !second_hand_)) return;
    const auto is_ending = [&](int peer) { return notices_->ending_of(peer).has_value(); };
    Deadline deadline(wait_policy_, rank_, "the end of Mpi");
    while (std::ranges::none_of(peers, is_ending) && deadline.waited() < longest_linger())
      deadline.wait_for(Deadline::any_rank);
    std::this_thread::sleep_for(std::min(Seconds(0.5), longest_linger()) / (unwinding ? 2 : 1));
  }

  [[nodiscard]] Seconds longest_linger() const { return std::min(Seconds(2), wait_policy_.timeout / 4); }

  WaitPolicy wait_policy_;
  MPI_Comm comm_ = MPI_COMM_NULL;
  int rank_ = 0;
  std::vector<int> hosts_, peers_;
  std::unique_ptr<MpiNotices> notices_;
  std::atomic<bool> failed_ = false;
  std::atomic<bool> second_hand_ = false;  ///< Another rank had reported a failure before this one failed.
  std::atomic<bool> closed_ = false;
  bool slow_link_ = false, delay_ = false;
  bool forked_ = false;
  AfterFork after_fork_{[this] { forked_ = true; }};
  std::unique_ptr<AfterFork> launcher_socket_ = keep_launcher_socket_from_children();
};

}  // namespace gradwire::detail
