#pragma once

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <csignal>
#include <mutex>
#include <thread>
#include <utility>

#include "gradwire/comm/transport/tcp/mesh.hpp"

namespace gradwire::detail {

/// Shares a `Mesh` among threads, and keeps it moving. A thread that waits for messages moves them itself,
/// which spares a switch of threads. While none does, a thread of this class sends what is left, and relays.
class ProgressEngine {
 public:
  /// With the arguments of a `Mesh`.
  template <class... Args>
  GRADWIRE_COLD explicit ProgressEngine(Args... args) : mesh_(std::move(args)...) {
    if (!mesh_.has_company()) return;
    // Signals are for the program's own threads.
    sigset_t all, usual;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &usual);
    const std::unique_ptr<sigset_t, void (*)(sigset_t*)> restore(
        &usual, [](sigset_t* mask) { pthread_sigmask(SIG_SETMASK, mask, nullptr); });
    thread_ = std::thread([this] { run(); });
  }

  ProgressEngine(const ProgressEngine&) = delete;
  ProgressEngine& operator=(const ProgressEngine&) = delete;
  GRADWIRE_COLD ~ProgressEngine() {
    stopping_ = true;
    mesh_.poller().wake();
    if (thread_.joinable()) thread_.join();
  }

  /// Returns `action(mesh)`.
  template <class Action>
  auto use(const Action& action) {
    require_own_process();
    used_.store(true, std::memory_order_relaxed);
    const std::scoped_lock lock(mutex_);
    return action(mesh_);
  }

  /// Like `Deadline::wait_for`, but it wakes when a socket has something to do.
  void pause(int peer, Deadline& deadline) const {
    if (deadline.should_pause(peer)) pause();
  }
  void pause() const { mesh_.poller().sleep(std::chrono::milliseconds(1)); }

  /// There the mesh may be in the middle of a change, and must be left alone.
  [[nodiscard]] bool in_forked_child() const { return forked_; }

  void require_own_process() const {
    if (forked_) throw Error("a child of fork is no rank, and cannot use its parent's world.");
  }

 private:
  void run() {
    while (!stopping_) {
      if (used_.exchange(false, std::memory_order_relaxed)) {
        mesh_.poller().sleep_ignoring_sockets(std::chrono::milliseconds(2));
        continue;
      }
      pump();
      mesh_.poller().sleep(std::chrono::milliseconds(20));
    }
  }

  void pump() try {
    const std::scoped_lock lock(mutex_);
    mesh_.pump();
  } catch (
      const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): the next thread that waits meets it again
  }

  Mesh mesh_;
  std::mutex mutex_;
  std::atomic<bool> used_ = false, stopping_ = false;
  bool forked_ = false;
  AfterFork after_fork_{[this] { forked_ = true; }};
  std::thread thread_;
};

}  // namespace gradwire::detail
