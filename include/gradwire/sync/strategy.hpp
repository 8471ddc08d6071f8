#pragma once

#include <concepts>

#include "gradwire/sync/options.hpp"
#include "gradwire/sync/replica.hpp"

namespace gradwire {

/// Turns this rank's gradients into new weights, together with the other ranks of its world.
template <class S>
concept Strategy = detail::HoldsReplica<S> && requires(S strategy, StepOptions options) {
  { strategy.step(options) } -> std::same_as<StepResult>;
  { strategy.stopping() } -> std::same_as<bool>;
  strategy.optimizer().lr = 1.0f;
};

}  // namespace gradwire
