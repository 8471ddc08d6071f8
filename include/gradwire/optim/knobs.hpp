#pragma once

#include <array>
#include <optional>
#include <tuple>
#include <type_traits>

#include "gradwire/core/state.hpp"
#include "gradwire/optim/optimizer.hpp"

namespace gradwire::detail {

/// The settings that schedules drive and checkpoints keep. An optimizer may lack the last two.
struct Knobs {
  double lr = 0;
  std::optional<double> momentum{};  ///< Its `momentum`, or its `betas[0]`.
  std::optional<double> weight_decay{};
};

template <class O>
concept DecaysWeights = requires(O optimizer) { optimizer.weight_decay = 0; };
template <class O>
concept HasMomentum = requires(O optimizer) { optimizer.momentum = 0; };
template <class O>
concept HasBetas = requires(O optimizer) { optimizer.betas[0] = 0; };
template <class O>
concept ListsSettings = requires(O optimizer) { std::get<0>(optimizer.settings()) = {}; };

template <Optimizer O>
Knobs knobs_of(const O& optimizer) {
  Knobs knobs{static_cast<double>(optimizer.lr)};
  if constexpr (HasMomentum<O>) {
    knobs.momentum = optimizer.momentum;
  } else if constexpr (HasBetas<O>) {
    knobs.momentum = optimizer.betas[0];
  }
  if constexpr (DecaysWeights<O>) knobs.weight_decay = optimizer.weight_decay;
  return knobs;
}

/// `Setting` is a number, or `AnyOptimizer`'s optional float.
template <class Setting>
void turn(Setting& setting, std::optional<double> to) {
  if (to) setting = static_cast<std::conditional_t<std::is_arithmetic_v<Setting>, Setting, float>>(*to);
}

template <Optimizer O>
void set_knobs(O& optimizer, const Knobs& knobs) {
  turn(optimizer.lr, knobs.lr);
  if constexpr (HasMomentum<O>) {
    turn(optimizer.momentum, knobs.momentum);
  } else if constexpr (HasBetas<O>) {
    turn(optimizer.betas[0], knobs.momentum);
  }
  if constexpr (DecaysWeights<O>) turn(optimizer.weight_decay, knobs.weight_decay);
}

template <Optimizer O>
void visit_knobs(O& optimizer, StateVisitor visit) {
  const Knobs has = knobs_of(optimizer);
  std::array values{has.lr, has.momentum.value_or(0), has.weight_decay.value_or(0)};
  visit(loose_state("optimizer", values));
  set_knobs(optimizer, {values[0], has.momentum ? std::optional(values[1]) : std::nullopt,
                        has.weight_decay ? std::optional(values[2]) : std::nullopt});
}

}  // namespace gradwire::detail
