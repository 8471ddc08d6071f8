#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <functional>
#include <string>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include "gradwire/comm/options.hpp"
#include "gradwire/comm/running_clock.hpp"
#include "gradwire/comm/waits.hpp"
#include "gradwire/core/algorithms.hpp"

namespace gradwire {
namespace detail {

/// By this, another thread ends a wait.
struct Cancellation {
  std::atomic<bool> set = false;
  std::string reason;  ///< Written before `set`. Empty if the channel's owner is being destroyed.
};

/// Knows every rank that a wait is for, where the wait itself names only the first.
class Roll {
 public:
  virtual ~Roll() = default;
  /// Adds those whose messages have not come. It is called from inside a wait, to word a warning or an error.
  virtual void add_absent(std::vector<int>& /*ranks*/) {}
};

}  // namespace detail

/// The clock of one rank's wait in one operation. A backend polls, and calls `wait_for` whenever nothing
/// has moved. Time in which the waiting thread is stopped does not count.
class Deadline {
 public:
  /// Lets a moment pass: it spins at first, then yields, then sleeps. Warns when half of the time
  /// is gone, and throws a `Timeout` that names `peer` when all of it is.
  void wait_for(int peer) {
    if (!should_pause(peer)) return;
    if (waited_ < yield_time) return std::this_thread::yield();
    // A sleep is a small share of the time already waited, so it adds little to any wait. The wait for a GPU
    // is as long as a backward, and the GPU is idle for whatever it adds.
    std::this_thread::sleep_for(std::min(waited_ / (peer == gpu ? 2048 : 32), longest_sleep));
  }

  /// Starts the clock again, because something moved.
  void renew() {
    polls_ = 0;
    waited_ = next_look_ = {};
    warned_ = warned_early_ = false;
    if (monitor_ != nullptr) monitor_->end();
  }

  // For gradwire's own use.

  static constexpr int any_rank = -1;
  static constexpr int gpu = -2;

  /// Another thread may set `cancelled`, which ends the wait with an error.
  Deadline(const detail::WaitPolicy& wait_policy, int rank, std::string_view operation,
           const detail::Cancellation* cancelled = nullptr, detail::Roll* roll = nullptr,
           detail::WaitMonitor* monitor = nullptr)
      : wait_policy_(&wait_policy),
        rank_(rank),
        operation_(operation),
        cancelled_(cancelled),
        roll_(roll),
        monitor_(monitor),
        clock_(wait_policy.timeout) {}

  /// All of `wait_for` but its pause, for a caller that can sleep until something happens. It returns false
  /// while the wait still spins.
  [[nodiscard]] bool should_pause(int peer) {
    if (polls_ < spins) {
      if (++polls_ == spins) clock_ = detail::RunningClock(wait_policy_->timeout);
      relax();
      return false;
    }
    heed_cancellation();
    waited_ = clock_.now();
    if (waited_ >= std::max(long_wait(), next_look_)) look_around(peer);
    if (waited_ >= wait_policy_->timeout / 2 && !wait_policy_->endless) warn_or_expire(peer);
    return true;
  }

  void heed_cancellation() const {
    if (cancelled_ == nullptr || !cancelled_->set) return;
    if (!cancelled_->reason.empty()) throw Error(cancelled_->reason);
    throw Error(detail::text("rank ", rank_, " destroyed its sync in the middle of a ", operation_, "."));
  }

  /// The time from when something last moved to the last `wait_for`, to within a few microseconds.
  [[nodiscard]] Seconds waited() const { return waited_; }

  [[nodiscard]] std::string_view operation() const { return operation_; }

  /// Such as "rank 0 waited in all_reduce for rank 2".
  GRADWIRE_COLD [[nodiscard]] std::string waiting(int peer) const {
    std::string whom = peer == gpu ? "its GPU, or a rank that its GPU waits for," : "any rank";
    if (peer >= 0) whom = detail::list_of_ranks(absent(peer));
    return detail::text(detail::name_of_rank(rank_), " waited in ", operation_, " for ", whom);
  }

  /// Throws the `Timeout`.
  GRADWIRE_COLD [[noreturn]] void expire(int peer) const {
    throw Timeout(detail::text(
        waiting(peer), " for ", wait_policy_->timeout.count(), " s and gave up.", others(),
        " A rank is stuck, dead or in another call. If it is only slow, raise GRADWIRE_TIMEOUT_S."));
  }

  /// Throws because of what another rank reported.
  GRADWIRE_COLD [[noreturn]] void abandon(std::string_view cause) const {
    const bool told = cause.find(detail::WaitMonitor::meanwhile) != std::string_view::npos;
    throw PeerFailure(detail::text(detail::name_of_rank(rank_), " stopped in ", operation_, " because ",
                                   cause, told ? "" : others()));
  }

 private:
  static constexpr int spins = 48;
  static constexpr Seconds yield_time{2e-3};
  static constexpr Seconds longest_sleep{1e-3};

  /// From then on, other ranks hear of a wait.
  [[nodiscard]] Seconds long_wait() const { return std::min(wait_policy_->timeout / 8, Seconds(10)); }
  [[nodiscard]] std::string_view others() const {
    return monitor_ != nullptr ? monitor_->others() : std::string_view();
  }

  GRADWIRE_COLD [[nodiscard]] std::vector<int> absent(int peer) const {
    if (peer < 0) return {};
    std::vector<int> ranks{peer};
    if (roll_ != nullptr) roll_->add_absent(ranks);
    detail::heap_sort(ranks, std::less());
    ranks.erase(std::unique(ranks.begin(), ranks.end()), ranks.end());
    return ranks;
  }

  /// A rank that only waits for one at work says nothing yet. Where it cannot know, it says what it waits in.
  GRADWIRE_COLD void look_around(int peer) {
    using Finding = detail::WaitMonitor::Finding;
    next_look_ = waited_ + long_wait() / 10;
    if (monitor_ == nullptr || peer == gpu) return;
    const Finding finding = monitor_->look(operation_, absent(peer));
    if (warned_early_ || wait_policy_->endless) return;
    if (finding == Finding::deadlock) {
      warned_early_ = true;
      wait_policy_->warn(rank_, detail::text(waiting(peer), ", which may be a deadlock.", others(),
                                             " Make the same calls in the same order on every rank."));
    } else if (finding == Finding::cannot_know && waited_ >= Seconds(20) && !warned_) {
      warned_early_ = true;
      wait_policy_->warn(
          rank_, detail::text(waiting(peer), " for 20 of its ", wait_policy_->timeout.count(), " s."));
    }
  }

  GRADWIRE_COLD void warn_or_expire(int peer) {
    if (waited_ >= wait_policy_->timeout) expire(peer);
    if (std::exchange(warned_, true)) return;
    wait_policy_->warn(rank_, detail::text(waiting(peer), " for half of its ", wait_policy_->timeout.count(),
                                           " s.", others()));
  }

  static void relax() {
#if defined(__x86_64__)
    __asm__ volatile("pause");
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
  }

  const detail::WaitPolicy* wait_policy_;
  int rank_;
  std::string_view operation_;
  const detail::Cancellation* cancelled_;
  detail::Roll* roll_;
  detail::WaitMonitor* monitor_;
  detail::RunningClock clock_;
  int polls_ = 0;
  bool warned_ = false, warned_early_ = false;
  Seconds waited_{}, next_look_{};
};

}  // namespace gradwire
