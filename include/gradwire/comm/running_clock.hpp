#pragma once

#include <algorithm>
#include <chrono>

#include "gradwire/comm/options.hpp"

namespace gradwire::detail {

/// The time that a polling thread has been running. A job that is suspended, or held in a debugger, must not
/// find its deadlines gone when it is continued, so a long gap between two readings counts only in small
/// part. Gaps that keep being long count in full, since they come from a loaded machine or from a poll that
/// blocks.
class RunningClock {
 public:
  /// `limit` is the time against which the readings will be compared.
  explicit RunningClock(Seconds limit) : usual_gap_(std::min(limit / 16, Seconds(0.25))) {}

  /// The time since the first reading.
  Seconds now() {
    const Clock::time_point wall = Clock::now();
    const Seconds gap = started_ ? std::min<Seconds>(wall - last_, longest_gap_) : Seconds(0);
    longest_gap_ = std::max({usual_gap_, 2 * gap, longest_gap_ / 2});
    started_ = true;
    last_ = wall;
    return total_ += gap;
  }

  /// A thread that sleeps for no longer than this between two readings loses no time.
  [[nodiscard]] Seconds longest_sleep() const { return usual_gap_ / 2; }

 private:
  using Clock = std::chrono::steady_clock;

  Seconds usual_gap_;
  Seconds longest_gap_{};  ///< The most that the next gap can count.
  Seconds total_{};
  Clock::time_point last_;
  bool started_ = false;
};

}  // namespace gradwire::detail
