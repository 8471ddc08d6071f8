#pragma once

#include <chrono>
#include <optional>

#include "gradwire/comm/options.hpp"

namespace gradwire::detail {

/// Ends a rank's round of steps by the clock. The time runs from the first step after an average has arrived,
/// since ranks have just waited for each other there.
class RoundClock {
 public:
  explicit RoundClock(Seconds length) : length_(length) {}

  [[nodiscard]] bool is_set() const { return length_ > Seconds(0); }

  /// Counts a step, and returns whether it is the last of its round, which the first never is. A rank that
  /// has run out of samples has nothing to wait for.
  bool ends_round(bool has_samples) {
    const Clock::time_point now = Clock::now();
    const bool ends = start_ && (!has_samples || now - *start_ >= length_);
    start_ = ends ? std::nullopt : std::optional(start_.value_or(now));
    return ends;
  }

  void reset() { start_.reset(); }

 private:
  using Clock = std::chrono::steady_clock;

  Seconds length_;
  std::optional<Clock::time_point> start_;
};

}  // namespace gradwire::detail
