#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "gradwire/comm/options.hpp"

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

/// Such as "rank 1, rank 2 and rank 5".
GRADWIRE_COLD inline std::string list_of_ranks(const std::vector<int>& ranks) {
  constexpr std::size_t most = 16;
  std::string words;
  for (std::size_t i = 0; i < std::min(ranks.size(), most); ++i) {
    if (i > 0) words += i + 1 == ranks.size() ? " and " : ", ";
    words += text("rank ", ranks[i]);
  }
  return ranks.size() > most ? text(words, " and ", ranks.size() - most, " more") : words;
}

}  // namespace detail

/// The clock of one rank's wait in one operation. A backend polls, and calls `wait_for` whenever nothing
/// has moved.
class Deadline {
 public:
  /// Lets a moment pass: it spins at first, then yields, then sleeps. Logs a warning when half of the time
  /// is gone, and throws a `Timeout` that names `peer` when all of it is.
  void wait_for(int peer) {
    if (polls_ < spins) {
      if (++polls_ == spins) since_ = Clock::now();
      return relax();
    }
    heed_cancellation();
    const Seconds idle = waited();
    if (idle >= patience_->timeout) expire(peer);
    if (!warned_ && idle >= patience_->timeout / 2 && patience_->log) {
      warned_ = true;
      patience_->log(
          detail::text(Error::prefix, waiting(peer), " for half of its ", patience_->timeout.count(), " s."));
    }
    // A sleep is a small share of the time already waited, so it adds little to any wait.
    idle < yield_time ? std::this_thread::yield()
                      : std::this_thread::sleep_for(std::min(idle / 32, longest_sleep));
  }

  /// Starts the clock again, because something moved.
  void renew() {
    polls_ = 0;
    warned_ = false;
  }

  // For gradwire's own use.

  static constexpr int any_rank = -1;
  static constexpr int gpu = -2;

  /// Another thread may set `cancelled`, which ends the wait with an error.
  Deadline(const detail::Patience& patience, int rank, std::string_view operation,
           const detail::Cancellation* cancelled = nullptr, detail::Roll* roll = nullptr)
      : patience_(&patience), rank_(rank), operation_(operation), cancelled_(cancelled), roll_(roll) {}

  void heed_cancellation() const {
    if (cancelled_ == nullptr || !cancelled_->set) return;
    if (!cancelled_->reason.empty()) throw Error(cancelled_->reason);
    throw Error(detail::text("rank ", rank_, " destroyed its sync in the middle of a ", operation_, "."));
  }

  /// The time since something last moved, to within a few microseconds.
  [[nodiscard]] Seconds waited() const {
    return polls_ < spins ? Seconds(0) : Seconds(Clock::now() - since_);
  }

  [[nodiscard]] std::string_view operation() const { return operation_; }

  /// Such as "rank 0 waited in all_reduce for rank 2".
  GRADWIRE_COLD [[nodiscard]] std::string waiting(int peer) const {
    std::string whom = peer == gpu ? "its GPU, or a rank that its GPU waits for," : "any rank";
    if (peer >= 0) {
      std::vector<int> absent{peer};
      if (roll_ != nullptr) roll_->add_absent(absent);
      std::ranges::sort(absent);
      absent.erase(std::unique(absent.begin(), absent.end()), absent.end());
      whom = detail::list_of_ranks(absent);
    }
    return detail::text("rank ", rank_, " waited in ", operation_, " for ", whom);
  }

  /// Throws the `Timeout`.
  GRADWIRE_COLD [[noreturn]] void expire(int peer) const {
    throw Timeout(
        detail::text(waiting(peer), " for ", patience_->timeout.count(),
                     " s and gave up. A rank is stuck, dead or in another call. If it is only slow, "
                     "raise GRADWIRE_TIMEOUT_S."));
  }

  /// Throws because of what another rank reported.
  GRADWIRE_COLD [[noreturn]] void abandon(std::string_view cause) const {
    throw PeerFailure(detail::text("rank ", rank_, " stopped in ", operation_, " because ", cause));
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr int spins = 48;
  static constexpr Seconds yield_time{2e-3};
  static constexpr Seconds longest_sleep{1e-3};

  static void relax() {
#if defined(__x86_64__)
    __asm__ volatile("pause");
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
  }

  const detail::Patience* patience_;
  int rank_;
  std::string_view operation_;
  const detail::Cancellation* cancelled_;
  detail::Roll* roll_;
  int polls_ = 0;
  bool warned_ = false;
  Clock::time_point since_;
};

}  // namespace gradwire
