#pragma once

// Picks a strategy from the time of a step and the times of its exchanges. docs/choosing.md has the losses
// that are behind these rules.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <optional>
#include <string>

#include "report.hpp"

namespace perf {

/// The fewest fragments whose delay is at most 3 steps, or else those with the shortest delay, if that
/// is at most a third. A delay has a quarter to spare.
inline std::optional<StrategyAdvice> diloco_within(std::int64_t period, double step_ms,
                                                   const Advice& average) {
  std::optional<StrategyAdvice> best;
  for (std::int64_t fragments = 1; fragments <= 8 && (!best || best->delay > 3); ++fragments) {
    const double ms =
        average.fixed_ms + (average.exchange_ms - average.fixed_ms) / static_cast<double>(fragments);
    const double steps = std::ceil(1.25 * ms / step_ms);
    const std::int64_t longest = period / std::max<std::int64_t>(fragments, 3);
    if (steps > static_cast<double>(longest)) continue;
    const auto delay = static_cast<std::int64_t>(steps);
    if (!best || delay < best->delay)
      best = StrategyAdvice{"diloco", average.codec, period, delay, fragments};
  }
  return best;
}

/// The first of these whose exchange adds at most a tenth to a step: dense, then `lossless`, which costs no
/// loss, and then DiLoCo with the shortest period that hides its `average`. Nothing if a step takes no time
/// to hide it in.
inline std::optional<StrategyAdvice> choose_strategy(double step_ms, const Advice& dense,
                                                     const Advice& lossless, const Advice& average) {
  for (const Advice* each : {&dense, &lossless}) {
    if (each->exchange_ms <= 0.1 * step_ms) return StrategyAdvice{"data-parallel", each->codec};
  }
  for (std::int64_t period = 30; step_ms > 0 && period < 1'000'000'000; period += (period / 40 + 1) * 10) {
    if (auto advice = diloco_within(period, step_ms, average)) return advice;
  }
  return std::nullopt;
}

}  // namespace perf
