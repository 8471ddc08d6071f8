#pragma once

#include <concepts>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <functional>
#include <list>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>

#include "gradwire/core/checks.hpp"
#include "gradwire/core/fork_detector.hpp"
#include "gradwire/core/integer.hpp"

namespace gradwire {

/// Calls `produce` on a thread, up to `depth` items ahead, until it returns nothing. With a depth of 0 there
/// is no thread.
template <std::move_constructible T>
class Prefetch {
 public:
  Prefetch(Count depth, std::function<std::optional<T>()> produce)
      : depth_(static_cast<std::size_t>(depth)), produce_(std::move(produce)) {
    detail::require_at_least("a Prefetch's depth", depth, 0);
    if (depth > 0) thread_ = std::thread([this] { serve(); });
  }

  Prefetch(const Prefetch&) = delete;
  Prefetch& operator=(const Prefetch&) = delete;

  /// Waits for a call of `produce` that is under way.
  ~Prefetch() {
    if (maker_.in_forked_child()) detail::reset_after_fork(thread_, mutex_, changed_);
    if (!thread_.joinable()) return;
    {
      const std::scoped_lock lock(mutex_);
      ended_ = true;
    }
    changed_.notify_all();
    thread_.join();
  }

  /// Returns the next item. An exception of `produce` is rethrown here, after the items before it.
  std::optional<T> next() {
    if (depth_ == 0) {
      std::optional<T> item = ended_ ? std::nullopt : produce_();
      ended_ = !item;
      return item;
    }
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return !ready_.empty() || ended_; });
    if (ready_.empty() && error_) std::rethrow_exception(error_);
    if (ready_.empty()) return std::nullopt;
    std::optional<T> item = std::move(ready_.front());
    ready_.pop_front();
    changed_.notify_all();
    return item;
  }

 private:
  void serve() {
    std::exception_ptr error;
    try {
      while (await_room()) {
        std::optional<T> item = produce_();
        if (!item) break;
        const std::scoped_lock lock(mutex_);
        ready_.push_back(std::move(*item));
        changed_.notify_all();
      }
    } catch (...) {
      error = std::current_exception();
    }
    const std::scoped_lock lock(mutex_);
    error_ = std::move(error);
    ended_ = true;
    changed_.notify_all();
  }

  bool await_room() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return ready_.size() < depth_ || ended_; });
    return !ended_;
  }

  std::size_t depth_;
  std::function<std::optional<T>()> produce_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::list<T> ready_;
  bool ended_ = false;
  std::exception_ptr error_;
  detail::ForkDetector maker_;
  std::thread thread_;
};

}  // namespace gradwire
