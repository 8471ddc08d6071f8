#pragma once

#include <cmath>
#include <concepts>
#include <optional>

#include "gradwire/device/arithmetic.hpp"
#include "gradwire/optim/knobs.hpp"
#include "gradwire/step/options.hpp"
#include "gradwire/strategy/assignment.hpp"
#include "gradwire/strategy/replica.hpp"

namespace gradwire {

/// Turns this rank's gradients into new weights, together with the other ranks of its world. It may also
/// have:
///
/// - `begin` and `ready`, to overlap with backward, and `set_samples`, for a count that comes between the
/// two.
/// - `steps()`, the run's steps through every resume.
/// - `settle()`, `unsettle()` and `settled()`, if ranks hold different weights between steps. All ranks call
///   the first two together, around a time in which their tensors must hold the same.
/// - `flush()`, which ends a run by sharing what has not been shared yet, and returns a `StepResult`.
template <class S>
concept Strategy = detail::HoldsReplica<S> && requires(S strategy, StepOptions options) {
  { strategy.step(options) } -> std::same_as<StepResult>;
  { strategy.stopping() } -> std::same_as<bool>;
  strategy.optimizer().lr = 1.0f;
};

namespace detail {

template <class S>
concept Overlaps = requires(S strategy, StepOptions options, Slot slot) {
  strategy.begin(options);
  strategy.ready(slot);
};
template <class S>
concept TakesLateSamples = requires(S strategy) { strategy.set_samples(Count(1)); };

template <class S>
concept CountsSteps = requires(S strategy) {
  { strategy.steps() } -> std::convertible_to<std::int64_t>;
};

template <class S>
concept Peeks = requires(S strategy, FunctionRef<void()> use) { strategy.peek(use); };

template <class S>
concept Flushes = requires(S strategy) { strategy.flush(); };
template <class S>
concept RemembersStop = requires(S strategy) { strategy.forget_stop(); };
template <class S>
concept Deals = requires(S strategy) {
  { strategy.servers() } -> std::same_as<BatchAssigner*>;
};
template <class S>
concept ShowsOwnState = requires(S strategy, StateVisitor visit) { strategy.visit_own_state(visit); };

/// A strategy without its type, and with defaults for the members that it lacks.
class Steering {
 public:
  virtual ~Steering() = default;

  [[nodiscard]] virtual Replica replica() const = 0;
  [[nodiscard]] virtual Knobs knobs() const = 0;
  virtual void set_knobs(const Knobs& knobs) = 0;

  virtual void begin(const StepOptions& options) = 0;
  virtual void set_samples(Count samples) = 0;
  virtual void ready(Slot slot) = 0;
  virtual StepResult step(const StepOptions& options) = 0;
  [[nodiscard]] virtual std::int64_t steps() const = 0;
  [[nodiscard]] virtual bool flushes() const = 0;
  virtual StepResult flush() = 0;
  /// Calls `use` while the tensors hold the common weights, if this rank alone can show current ones.
  virtual void peek(FunctionRef<void()> use) = 0;
  [[nodiscard]] virtual bool stopping() const = 0;
  /// One that the other ranks have not yet heard of.
  virtual void forget_stop() = 0;

  /// Whether all ranks get the same result from each step.
  [[nodiscard]] virtual bool in_lock_step() const = 0;
  [[nodiscard]] virtual BatchAssigner* servers() const = 0;
  /// Of this rank's, if it has any.
  [[nodiscard]] virtual std::optional<double> residual_norm() const = 0;
};

template <Strategy S>
class SteeringOf final : public Steering {
 public:
  explicit SteeringOf(S& strategy) : strategy_(&strategy) {}

  [[nodiscard]] Replica replica() const override { return *strategy_; }
  [[nodiscard]] Knobs knobs() const override { return knobs_of(strategy_->optimizer()); }
  void set_knobs(const Knobs& knobs) override { detail::set_knobs(strategy_->optimizer(), knobs); }

  void begin([[maybe_unused]] const StepOptions& options) override {
    if constexpr (Overlaps<S>) {
      strategy_->begin(options);
    } else {
      throw InvalidArgument("this strategy cannot overlap with backward: it has no begin and ready.");
    }
  }

  void set_samples([[maybe_unused]] Count samples) override {
    if constexpr (TakesLateSamples<S>) {
      strategy_->set_samples(samples);
    } else {
      throw InvalidArgument(
          "this strategy cannot take a batch's count under overlap: it has no set_samples.");
    }
  }

  void ready([[maybe_unused]] Slot slot) override {
    if constexpr (Overlaps<S>) strategy_->ready(slot);
  }

  StepResult step(const StepOptions& options) override { return strategy_->step(options); }

  [[nodiscard]] std::int64_t steps() const override {
    if constexpr (CountsSteps<S>) {
      return strategy_->steps();
    } else {
      throw InvalidArgument("steps was called on a strategy that does not count them.");
    }
  }

  void peek(FunctionRef<void()> use) override {
    if constexpr (Peeks<S>) {
      strategy_->peek(use);
    } else if constexpr (Settles<S>) {
      if (strategy_->settled()) use();
    } else {
      use();
    }
  }

  [[nodiscard]] bool flushes() const override { return Flushes<S>; }

  StepResult flush() override {
    StepResult result;
    if constexpr (Flushes<S>) result = strategy_->flush();
    return result;
  }

  [[nodiscard]] bool stopping() const override { return strategy_->stopping(); }

  void forget_stop() override {
    if constexpr (RemembersStop<S>) strategy_->forget_stop();
  }

  [[nodiscard]] bool in_lock_step() const override { return !Settles<S>; }

  [[nodiscard]] BatchAssigner* servers() const override {
    if constexpr (Deals<S>) {
      return strategy_->servers();
    } else {
      return nullptr;
    }
  }

  [[nodiscard]] std::optional<double> residual_norm() const override {
    std::optional<double> squares;
    const auto add = [&](const State& state) {
      if (state.name != "residual") return;
      const std::span<const float> values = state.values.as<float>();
      squares = squares.value_or(0) +
                (state.on_device ? strategy_->parameters().device().template sum<double>(Square{}, values)
                                 : sum_of_squares(Host(), values));
    };
    if constexpr (ShowsOwnState<S>) {
      strategy_->visit_own_state(add);
    } else {
      strategy_->visit_state(add);
    }
    return squares ? std::optional(std::sqrt(*squares)) : std::nullopt;
  }

 private:
  S* strategy_;
};

}  // namespace detail
}  // namespace gradwire
