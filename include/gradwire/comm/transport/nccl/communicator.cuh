#pragma once

#include <nccl.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "gradwire/comm/call.hpp"
#include "gradwire/comm/link.hpp"
#include "gradwire/device/cuda/stream.cuh"

namespace gradwire::detail {

/// A communicator that does not block says `ncclInProgress` for calls that went well.
inline void check_nccl(ncclResult_t result, std::string_view attempt) {
  if (result == ncclSuccess || result == ncclInProgress) return;
  throw Error(
      text("NCCL failed to ", attempt, ": ", ncclGetErrorString(result), ". ", ncclGetLastError(nullptr)));
}

/// Polls until the last call on `comm` has been carried out, or has been queued on its stream.
inline void settle(ncclComm_t comm, int rank, std::string_view attempt, Deadline& deadline, Wire* news) {
  for (deadline.renew();; deadline.wait_for(Deadline::gpu)) {
    ncclResult_t state = ncclSuccess;
    check_nccl(ncclCommGetAsyncError(comm, &state), attempt);
    if (state == ncclSuccess) return;
    if (state != ncclInProgress)
      check_nccl(state, text(attempt, " in ", deadline.operation(), " on rank ", rank));
    if (news != nullptr) news->heed_failure(deadline);
  }
}

using NcclCalls = FunctionRef<void(ncclComm_t, cudaStream_t)>;

/// One rank's NCCL communicator, and the thread that watches it. A backend's channels share one, except
/// those of `open_for_data`.
///
/// A kernel of NCCL spins for as long as a peer stays away, and with it whoever waits for the stream: the
/// caller's own code too, or a cudaFree in a destructor. Only an abort ends that, and only another thread can
/// be relied on to call it.
class Communicator {
 public:
  /// `members` has the world rank of each of NCCL's ranks. `news` ends the wait for them early. One that is
  /// `beside` another is reserved together with it, since two must not run in an order that differs by rank.
  GRADWIRE_COLD Communicator(const Stream& stream, const ncclUniqueId& id, std::vector<int> members,
                             int world_rank, WaitPolicy wait_policy, Wire* news,
                             const Communicator* beside = nullptr)
      : stream_(stream),
        members_(std::move(members)),
        world_rank_(world_rank),
        wait_policy_(std::move(wait_policy)),
        watched_(stream),
        latest_(stream),
        spare_(stream),
        reservation_(beside != nullptr ? beside->reservation_ : std::make_shared<Reservation>()) {
    // NCCL launches from a thread of its own, for which that name stands for another stream.
    if (stream_.handle() == cudaStreamPerThread)
      throw InvalidArgument("Nccl cannot use cudaStreamPerThread. Create a stream with cudaStreamCreate.");
    const GpuScope scope(stream_.gpu());
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;  // A call that blocks could not be given up.
    Deadline deadline(wait_policy_, world_rank_, "Nccl");
    try {
      check_nccl(ncclCommInitRankConfig(&comm_, static_cast<int>(members_.size()), id, rank_of(world_rank_),
                                        &config),
                 "start");
      settle(comm_, world_rank_, "start", deadline, news);
      watchdog_ = std::thread([this] { watch(); });
    } catch (...) {
      give_up(std::current_exception());
      abort();
      throw;
    }
  }

  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;

  /// Lets queued work end, up to the deadline. While an exception unwinds it aborts, since peers may be
  /// waiting for calls that will not come.
  GRADWIRE_COLD ~Communicator() {
    if (maker_.in_forked_child()) {
      reset_after_fork(watchdog_, wake_, mutex_);
      return;
    }
    {
      const std::scoped_lock lock(mutex_);
      stopping_ = true;
    }
    wake_.notify_one();
    watchdog_.join();
    try {
      if (std::uncaught_exceptions() == exceptions_) close();
    } catch (...) {  // NOLINT(bugprone-empty-catch): all that is left to do is the abort below
    }
    abort();
  }

  [[nodiscard]] const std::vector<int>& members() const { return members_; }
  [[nodiscard]] int world_rank() const { return world_rank_; }
  [[nodiscard]] int rank_of(int world_rank) const {
    return static_cast<int>(std::find(members_.begin(), members_.end(), world_rank) - members_.begin());
  }

  /// Between these two, a sync's thread makes calls at times that differ by rank. No other call could take
  /// the same place among them on all ranks.
  void reserve(const Stream& holder) {
    if (reservation_->holder != nullptr) refuse("begin");
    reservation_->thread = std::this_thread::get_id();
    reservation_->holder = &holder;
  }
  void release() { reservation_->holder = nullptr; }
  void require_free(const Stream& stream, std::string_view operation) const {
    if (reservation_->holder != nullptr && !stream.diverted()) refuse(operation);
  }

  /// For messages from host memory. The sync that holds NCCL sends them on its second stream, where they do
  /// not wait for backward.
  [[nodiscard]] const Stream& stream_for_host(const Stream& usual, std::string_view operation) const {
    const Stream* const holder = reservation_->holder;
    if (holder != nullptr && reservation_->thread == std::this_thread::get_id()) refuse(operation);
    return holder != nullptr ? *holder : usual;
  }

  /// Makes NCCL calls as one group, and returns when they are on the stream.
  void queue(const Stream& stream, Deadline& deadline, Wire* news, NcclCalls calls) {
    if (failed_) std::rethrow_exception(failure_);
    const GpuScope scope(stream_.gpu());
    {
      const std::scoped_lock lock(mutex_);
      if (failed_) std::rethrow_exception(failure_);
      try {
        grouped(stream, calls);
        settle(comm_, world_rank_, "queue an exchange", deadline, news);
      } catch (...) {
        give_up(std::current_exception());
        throw;
      }
    }
    mark(stream, deadline.operation());
  }

  void fail(const std::string& cause) {
    if (failed_) return;  // The watchdog may hold the lock for as long as its abort takes.
    const std::scoped_lock lock(mutex_);
    give_up(std::make_exception_ptr(Error(text("NCCL was aborted because ", cause))));
  }

  [[nodiscard]] std::exception_ptr failure() const { return failed_ ? failure_ : nullptr; }

 private:
  struct Reservation {
    std::atomic<const Stream*> holder = nullptr;
    std::thread::id thread;
  };

  GRADWIRE_COLD [[noreturn]] static void refuse(std::string_view operation) {
    throw InvalidArgument(
        text(operation,
             " needs NCCL, which a sync has to itself from its begin to its step, and a LocalSgd "
             "with a delay while its average is under way."));
  }

  void grouped(const Stream& stream, NcclCalls calls) {
    check_nccl(ncclGroupStart(), "open a group");
    try {
      calls(comm_, stream.handle());
    } catch (...) {
      ncclGroupEnd();  // Or the thread's later calls would all join this group.
      throw;
    }
    check_nccl(ncclGroupEnd(), "queue an exchange");
  }

  /// The watchdog follows one event until it has passed, and then the latest. If it always followed the
  /// latest, it would see no progress while the host stays ahead of the GPU.
  void mark(const Stream& stream, std::string_view operation) {
    // Outside the lock, since it blocks while a stuck kernel keeps the stream full.
    spare_.record(stream.handle());
    const std::scoped_lock lock(mutex_);
    if (!watched_call_) restart_clock();
    std::swap(spare_, watched_call_ ? latest_ : watched_);
    (watched_call_ ? latest_call_ : watched_call_) = Call(operation);
  }

  void restart_clock() { clock_ = RunningClock(wait_policy_.timeout); }

  /// Returns whether queued work is left, and throws if that has failed or is overdue.
  bool poll() {
    while (watched_call_ && !watched_.pending()) {
      std::swap(watched_, latest_);
      watched_call_ = std::exchange(latest_call_, std::nullopt);
      restart_clock();
    }
    if (!watched_call_) return false;
    ncclResult_t state = ncclSuccess;
    check_nccl(ncclCommGetAsyncError(comm_, &state), "report its state");
    if (state != ncclSuccess)
      check_nccl(state, text("run ", watched_call_->name(), " on rank ", world_rank_));
    if (clock_.now() >= wait_policy_.timeout)
      Deadline(wait_policy_, world_rank_, watched_call_->name()).expire(Deadline::gpu);
    return true;
  }

  GRADWIRE_COLD void watch() {
    // Without this, a query here would break a graph that another thread is capturing.
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    cudaSetDevice(stream_.gpu());
    cudaThreadExchangeStreamCaptureMode(&mode);
    std::unique_lock lock(mutex_);
    try {
      while (!wake_.wait_for(lock, std::chrono::milliseconds(20), [&] { return stopping_ || failed_; }))
        poll();
    } catch (...) {
      give_up(std::current_exception());
    }
    if (failed_) abort();
  }

  void close() {
    if (failed_) return;
    const GpuScope scope(stream_.gpu());
    while (poll()) std::this_thread::sleep_for(std::chrono::milliseconds(1));
    Deadline deadline(wait_policy_, world_rank_, "~Nccl");
    check_nccl(ncclCommFinalize(comm_), "end");
    settle(comm_, world_rank_, "end", deadline, nullptr);
    ncclCommDestroy(std::exchange(comm_, nullptr));
  }

  /// The cause is known before the stream moves on, so that nobody takes an aborted result for a good one.
  /// The abort is left to the watchdog. It waits for all kernels on the GPU, those of this rank's other
  /// communicators too, and so each must be aborted by a thread of its own.
  GRADWIRE_COLD void give_up(std::exception_ptr cause) {
    if (failed_) return;
    failure_ = std::move(cause);
    failed_ = true;
    wait_policy_.warn(world_rank_, text("rank ", world_rank_, " aborts NCCL: ", cause_of(failure_)));
    wake_.notify_one();
  }

  void abort() {
    if (comm_ != nullptr) ncclCommAbort(std::exchange(comm_, nullptr));
  }

  Stream stream_;
  std::vector<int> members_;
  int world_rank_;
  WaitPolicy wait_policy_;
  int exceptions_ = std::uncaught_exceptions();
  ForkDetector maker_;

  Event watched_, latest_;
  Event spare_;       ///< The watchdog never touches it.
  std::mutex mutex_;  ///< NCCL takes one thread at a time. It also guards the events and all that follows.
  ncclComm_t comm_ = nullptr;
  std::optional<Call> watched_call_, latest_call_;
  RunningClock clock_{wait_policy_.timeout};  ///< Of the watched call.
  bool stopping_ = false;
  std::exception_ptr failure_;  ///< Set once, before `failed_`.
  std::atomic<bool> failed_ = false;
  std::shared_ptr<Reservation> reservation_;

  std::condition_variable wake_;
  std::thread watchdog_;
};

/// They are queued as one group, so that none waits for another.
struct SendsAndReceives {
  const Communicator& nccl;
  std::span<const Send> sends;
  std::span<const Receive> receives;

  void operator()(ncclComm_t comm, cudaStream_t stream) const {
    for (const auto& [peer, bytes] : sends)
      check_nccl(ncclSend(bytes.data(), bytes.size(), ncclUint8, nccl.rank_of(peer), comm, stream), "send");
    for (const auto& [peer, bytes] : receives)
      check_nccl(ncclRecv(bytes.data(), bytes.size(), ncclUint8, nccl.rank_of(peer), comm, stream),
                 "receive");
  }
};

}  // namespace gradwire::detail
