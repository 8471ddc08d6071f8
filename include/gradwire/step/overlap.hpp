#pragma once

#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <exception>
#include <functional>
#include <mutex>
#include <span>
#include <thread>
#include <utility>
#include <vector>

#include "gradwire/comm/channel.hpp"
#include "gradwire/core/algorithms.hpp"
#include "gradwire/step/buckets.hpp"

namespace gradwire::detail {

/// A thread that runs each step's exchange while backward goes on, and tells it which buckets are complete.
class Overlap {
 public:
  struct Work {
    std::function<void()> exchange;
    /// Called once a step for each bucket, by the thread that completes it. What it throws ends the step.
    std::function<void(std::size_t bucket)> completed;
  };

  GRADWIRE_COLD Overlap(Channel& channel, std::span<const Bucket> buckets, std::size_t slots, Work work)
      : channel_(&channel),
        buckets_(buckets),
        work_(std::move(work)),
        bucket_of_(slots, buckets.size()),
        ready_(slots),
        missing_(buckets.size()) {
    for (std::size_t bucket = 0; bucket < buckets.size(); ++bucket) {
      for (const Member& member : buckets[bucket].members) bucket_of_[member.slot] = bucket;
    }
    thread_ = std::thread([this] { serve(); });
  }

  Overlap(const Overlap&) = delete;
  Overlap& operator=(const Overlap&) = delete;

  ~Overlap() { stop(); }

  /// Ends the thread. If an exchange is under way, the caller must have cancelled its channel.
  GRADWIRE_COLD void stop() {
    if (channel_->link().in_forked_child()) reset_after_fork(thread_, mutex_, changed_);
    if (!thread_.joinable()) return;
    change([&] { ending_ = true; });
    thread_.join();
  }

  void begin() {
    change([&] {
      fill_with(ready_, char{0});
      for (std::size_t i = 0; i < buckets_.size(); ++i) missing_[i] = buckets_[i].members.size();
      running_ = true;
      any_ready_ = false;
    });
  }

  /// Runs `action` and returns true, unless a tensor is ready, after which the exchange may have started.
  [[nodiscard]] bool before_any_is_ready(FunctionRef<void()> action) {
    const std::scoped_lock lock(mutex_);
    if (!any_ready_) action();
    return !any_ready_;
  }

  [[nodiscard]] bool is_ready(std::size_t slot) {
    const std::scoped_lock lock(mutex_);
    return ready_[slot] != 0;
  }

  /// Returns false if it had been marked before.
  [[nodiscard]] bool mark_ready(std::size_t slot) {
    const std::scoped_lock lock(mutex_);
    if (std::exchange(ready_[slot], char{1}) != 0) return false;
    if (!std::exchange(any_ready_, true)) changed_.notify_all();
    const std::size_t bucket = bucket_of_[slot];  // An empty or frozen tensor has none.
    if (bucket < buckets_.size() && --missing_[bucket] == 0) {
      complete(bucket);
      changed_.notify_all();
    }
    return true;
  }

  /// For the exchange. This wait is for the rank's own backward, so it has no deadline. Meanwhile it keeps
  /// the messages of earlier buckets moving.
  void await(std::size_t bucket) {
    const auto over = [&] { return missing_[bucket] == 0 || ending_; };
    while (channel_->host().group().wire().progress()) {
      std::unique_lock lock(mutex_);
      if (changed_.wait_for(lock, std::chrono::microseconds(200), over)) break;
    }
    std::unique_lock lock(mutex_);
    changed_.wait(lock, over);
    channel_->heed_cancellation();
    if (incomplete_) std::rethrow_exception(incomplete_);
  }

  /// Takes all tensors as ready, waits for the exchange, and returns what it threw.
  [[nodiscard]] std::exception_ptr finish() {
    std::unique_lock lock(mutex_);
    for (std::size_t bucket = 0; bucket < buckets_.size(); ++bucket) {
      if (std::exchange(missing_[bucket], 0) > 0) complete(bucket);
    }
    any_ready_ = true;
    changed_.notify_all();
    changed_.wait(lock, [&] { return !running_; });
    return std::exchange(error_, nullptr);
  }

 private:
  void change(FunctionRef<void()> action) {
    const std::scoped_lock lock(mutex_);
    action();
    changed_.notify_all();
  }

  void complete(std::size_t bucket) try { work_.completed(bucket); } catch (...) {
    incomplete_ = std::current_exception();
  }

  /// The exchange starts with the first tensor that is ready. Until then, the samples may still change.
  bool next_step() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return (running_ && any_ready_) || ending_; });
    return running_;
  }

  void serve() {
    while (next_step()) {
      try {
        work_.exchange();
      } catch (...) {
        error_ = std::current_exception();
      }
      change([&] { running_ = false; });
    }
  }

  Channel* channel_;
  std::span<const Bucket> buckets_;
  Work work_;
  std::vector<std::size_t> bucket_of_;
  std::vector<char> ready_;
  std::vector<std::size_t> missing_;  ///< Tensors, by bucket.
  bool running_ = false;
  bool any_ready_ = false;
  bool ending_ = false;
  std::exception_ptr error_;
  std::exception_ptr incomplete_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::thread thread_;
};

}  // namespace gradwire::detail
