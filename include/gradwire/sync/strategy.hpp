#pragma once

#include <concepts>

#include "gradwire/comm/backend.hpp"
#include "gradwire/core/state.hpp"
#include "gradwire/sync/options.hpp"

namespace gradwire {

/// Turns this rank's gradients into new weights, together with the other ranks of its world.
template <class S>
concept Strategy = requires(S strategy, StepOptions options, StateVisitor visit) {
  { strategy.step(options) } -> std::same_as<StepResult>;
  { strategy.world() } -> std::convertible_to<AnyBackend&>;
  strategy.optimizer().lr = 1.0f;
  strategy.visit_state(visit);
};

}  // namespace gradwire
