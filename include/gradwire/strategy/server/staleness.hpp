#pragma once

// The staleness policies that act on the server.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <span>

#include "gradwire/strategy/server/shard.hpp"

namespace gradwire::detail {

/// DC-ASGD: a first-order correction from the pulled weights to the present ones, in which the square of the
/// gradient stands in for the Hessian.
template <Real T>
struct CompensateDelay {
  T lambda;

  template <Value V>
  GRADWIRE_INLINE void operator()(V& gradient, const V& weight, const V& pulled) const {
    gradient += lambda * gradient * gradient * (weight - pulled);
  }
  template <Value V>
  GRADWIRE_INLINE void operator()(V& gradient, const V& weight, const V& pulled, V& mean_square) const {
    const V square = gradient * gradient;
    mean_square = T(0.95) * mean_square + T(0.05) * square;
    gradient += lambda * square / sqrt(mean_square + T(1e-7)) * (weight - pulled);
  }
};

inline constexpr double gap_decay = 0.999;

template <Real T>
struct PenalizeGap {
  T largest_rate, unbias;

  template <Value V>
  GRADWIRE_INLINE void operator()(V& gradient, const V& weight, const V& pulled, const V& mean_square) const {
    const V usual_step = largest_rate * (sqrt(unbias * mean_square) + T(1e-8));
    gradient = gradient / (T(1) + abs(weight - pulled) / usual_step);
  }
};

/// Keeps Gap-Aware's running mean of squared steps. An update divided by its rate is SGD's velocity, and has
/// the same meaning for any other optimizer.
template <Real T>
struct NoteStep {
  T per_rate;

  template <Value V>
  GRADWIRE_INLINE void operator()(const V& before, const V& weight, V& mean_square) const {
    const V velocity = per_rate * (before - weight);
    mean_square = T(gap_decay) * mean_square + T(1 - gap_decay) * velocity * velocity;
  }
};

/// A gradient that is about to be applied, `delay` updates after its worker got the weights `pulled`.
template <Real T>
struct StaleGradient {
  std::span<T> values;
  std::span<const T> pulled;
  std::int64_t delay;
  double rate;
};

/// Corrects the gradient, and calls `update` with a factor on the rate.
template <Real T>
void update_despite_delay(Host& host, const ServerOptions& options, Shard<T>& shard,
                          const StaleGradient<T>& gradient, FunctionRef<void(double)> update) {
  const FlushToZero guard;
  const std::span<const T> weights = shard.weights();
  const auto correct = [&](const auto& formula, auto... more) {
    host.for_each<T>(formula, gradient.values, weights, gradient.pulled, more...);
  };
  switch (options.staleness) {
    case Staleness::divide_rate:
      return update(1 / static_cast<double>(std::max<std::int64_t>(gradient.delay, 1)));
    case Staleness::dc_asgd:
      correct(CompensateDelay<T>{static_cast<T>(options.lambda.value_or(0.04))});
      return update(1);
    case Staleness::dc_asgd_adaptive:
      correct(CompensateDelay<T>{static_cast<T>(options.lambda.value_or(2))}, shard.array(mean_square_array));
      return update(1);
    case Staleness::gap_aware: break;
    default: return update(1);
  }

  constexpr double least_rate = 1e-20;  // With a lower rate, quotients could overflow a float.
  if (gradient.rate < least_rate) return update(1);
  const std::span<T> mean_square = shard.array(mean_square_array);
  shard.largest_rate() = std::max(shard.largest_rate(), gradient.rate);
  if (shard.updates() > 0) {
    correct(PenalizeGap<T>{static_cast<T>(shard.largest_rate()),
                           static_cast<T>(1 / (1 - std::pow(gap_decay, shard.updates())))},
            read_only(mean_square));
  }
  const auto before = host.scratch<T>(weights.size());
  Host::copy(std::as_bytes(weights), std::as_writable_bytes(before.span()));
  update(1);
  host.for_each<T>(NoteStep<T>{static_cast<T>(1 / gradient.rate)}, read_only(before.span()), weights,
                   mean_square);
}

}  // namespace gradwire::detail
