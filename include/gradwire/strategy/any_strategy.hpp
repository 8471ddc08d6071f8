#pragma once

#include <concepts>
#include <cstdint>
#include <memory>
#include <utility>

#include "gradwire/optim/any_optimizer.hpp"
#include "gradwire/strategy/replica.hpp"

namespace gradwire {
namespace detail {

template <class S, class T, class D>
concept ErasableStrategy = Strategy<S> && std::move_constructible<S> && requires(S strategy) {
  { strategy.optimizer() } -> std::same_as<BasicAnyOptimizer<T, D>&>;
  { strategy.parameters() } -> std::convertible_to<const Parameters<T, D>&>;
  { strategy.bytes_sent() } -> std::convertible_to<std::uint64_t>;
  strategy.broadcast_weights();
};

}  // namespace detail

/// A strategy chosen at run time, at one indirect call per step. It takes over any strategy whose optimizer
/// is an `AnyOptimizer`. A member that the strategy lacks does nothing, except that `begin`, `set_samples`,
/// `steps` and `serve` throw.
template <Real T, Device D>
class BasicAnyStrategy {
  using Optimizer = BasicAnyOptimizer<T, D>;

 public:
  template <class S>
    requires(!std::same_as<S, BasicAnyStrategy> && detail::ErasableStrategy<S, T, D>)
  BasicAnyStrategy(S strategy)
      : parameters_(strategy.parameters()),
        held_(std::make_unique<detail::StrategyAdapter<S>>(std::move(strategy))) {}

  [[nodiscard]] bool is_server() const { return held_->is_server(); }
  void serve() { held_->serve(); }

  void begin(const StepOptions& options = {}) { held_->begin(options); }
  void set_samples(Count samples) { held_->set_samples(samples); }
  void ready(Slot slot) { held_->ready(slot); }
  StepResult step(const StepOptions& options = {}) { return held_->step(options); }
  StepResult flush() { return held_->flush(); }

  void settle() { held_->settle(); }
  void unsettle() { held_->unsettle(); }
  [[nodiscard]] bool settled() const { return held_->settled(); }

  [[nodiscard]] Optimizer& optimizer() { return *static_cast<Optimizer*>(held_->optimizer()); }
  /// Returns null unless the strategy has an outer optimizer that is an `AnyOptimizer`.
  [[nodiscard]] Optimizer* outer_optimizer() { return static_cast<Optimizer*>(held_->outer_optimizer()); }
  void broadcast_weights() { held_->broadcast_weights(); }
  void visit_state(StateVisitor visit) { held_->visit_state(visit); }

  [[nodiscard]] std::int64_t steps() const { return held_->steps(); }
  [[nodiscard]] bool stopping() const { return held_->stopping(); }
  [[nodiscard]] const Parameters<T, D>& parameters() const { return parameters_; }
  [[nodiscard]] AnyBackend& world() const { return held_->world(); }
  [[nodiscard]] std::uint64_t bytes_sent() const { return held_->bytes_sent(); }

  // For gradwire's own use.
  [[nodiscard]] detail::StrategyInterface& erased() const { return *held_; }

 private:
  Parameters<T, D> parameters_;
  std::unique_ptr<detail::StrategyInterface> held_;
};

using AnyStrategy = BasicAnyStrategy<float, Host>;

}  // namespace gradwire
