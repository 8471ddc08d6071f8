#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <exception>
#include <mutex>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

#include "gradwire/core/fork_detector.hpp"
#include "gradwire/core/function_ref.hpp"
#include "gradwire/device/flush_to_zero.hpp"

namespace gradwire::detail {

/// Threads that help one caller at a time with its loops. They start when they are first needed, and sleep
/// when they are idle.
class ThreadPool {
 public:
  ThreadPool() = default;
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;

  GRADWIRE_COLD ~ThreadPool() {
    if (!threads_.empty() && maker_.in_forked_child()) reset_after_fork(threads_, mutex_, posted_);
    std::unique_lock lock(mutex_);
    ending_ = true;
    lock.unlock();
    posted_.notify_all();
    for (std::thread& thread : threads_) thread.join();
  }

  /// Calls `work(i)` for each i below `count`, and rethrows the first error. The caller takes whatever no
  /// thread has begun, so it never waits for one to wake up.
  void run(std::size_t count, FunctionRef<void(std::size_t)> work) {
    if (count - 1 > wanted_) start_threads(count - 1);
    job_ = {&work, count, FloatControl::get()};
    unfinished_.store(count, std::memory_order_relaxed);
    unclaimed_ = count;
    if (sleepers_ > 0) {
      const std::scoped_lock lock(mutex_);
      posted_.notify_all();
    }
    take_work();
    while (unfinished_.load(std::memory_order_acquire) > 0) std::this_thread::yield();
    if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
  }

 private:
  /// The loops of one step follow each other within so long, and to wake a thread for each would cost more.
  static constexpr std::chrono::microseconds awake_time{1000};

  struct Job {
    const FunctionRef<void(std::size_t)>* work = nullptr;
    std::size_t count = 0;
    std::uint64_t float_control = 0;  ///< The caller's, so that all threads round alike.
  };

  /// Where the system refuses a thread, the caller does that thread's work.
  GRADWIRE_COLD void start_threads(std::size_t count) try {
    wanted_ = count;
    while (threads_.size() < count) threads_.emplace_back([this] { serve(); });
  } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch)
  }

  void serve() {
    for (std::unique_lock lock(mutex_, std::defer_lock);; take_work()) {
      const auto until = std::chrono::steady_clock::now() + awake_time;
      while (unclaimed_ == 0 && std::chrono::steady_clock::now() < until) std::this_thread::yield();
      if (unclaimed_ > 0) continue;
      lock.lock();
      ++sleepers_;
      posted_.wait(lock, [&] { return unclaimed_ > 0 || ending_; });
      --sleepers_;
      if (ending_) return;
      lock.unlock();
    }
  }

  void take_work() {
    for (std::size_t left = unclaimed_; left > 0; left = unclaimed_) {
      if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
      try {
        FloatControl::set(job_.float_control);
        (*job_.work)(job_.count - left);
      } catch (...) {
        const std::scoped_lock lock(mutex_);
        if (!error_) error_ = std::current_exception();
      }
      unfinished_.fetch_sub(1, std::memory_order_release);
    }
  }

  Job job_;  ///< It stays as it is while any of it is unfinished.
  std::atomic<std::size_t> unclaimed_ = 0, unfinished_ = 0, sleepers_ = 0;
  std::exception_ptr error_;
  bool ending_ = false;
  std::mutex mutex_;
  std::condition_variable posted_;
  std::size_t wanted_ = 0;
  std::vector<std::thread> threads_;
  ForkDetector maker_;
};

}  // namespace gradwire::detail
