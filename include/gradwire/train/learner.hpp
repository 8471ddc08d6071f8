#pragma once

// The loop's view of a model and its strategy. This is all that is instantiated per strategy.

#include <cmath>
#include <optional>
#include <string>

#include "gradwire/optim/knobs.hpp"
#include "gradwire/sync/accumulator.hpp"
#include "gradwire/sync/strategy.hpp"

namespace gradwire::detail {

class Learner {
 public:
  virtual ~Learner() = default;

  [[nodiscard]] virtual Replica replica() const = 0;
  virtual void visit_model_state(StateVisitor visit) = 0;

  [[nodiscard]] virtual Knobs knobs() const = 0;
  virtual void set_knobs(const Knobs& knobs) = 0;

  virtual void begin(const StepOptions& options) = 0;
  virtual void ready(Slot slot) = 0;
  virtual void accumulate(std::size_t samples) = 0;
  virtual void finish_accumulating() = 0;
  virtual StepResult step(const StepOptions& options) = 0;
  [[nodiscard]] virtual bool stopping() const = 0;

  virtual void before_evaluation() = 0;
  /// Of this rank's, if it has any.
  [[nodiscard]] virtual std::optional<double> residual_norm() const = 0;
  [[nodiscard]] virtual std::size_t element_bytes() const = 0;
};

template <class S>
concept Overlaps = requires(S strategy, StepOptions options, Slot slot) {
  strategy.begin(options);
  strategy.ready(slot);
};

template <class M>
concept PreparesEvaluation = requires(M model) { model.before_evaluation(); };

template <class M, Strategy S, Real T, Device D>
class LearnerOf final : public Learner {
 public:
  LearnerOf(M& model, S& strategy, const Parameters<T, D>& parameters)
      : model_(&model), strategy_(&strategy), accumulator_(parameters) {}

  [[nodiscard]] Replica replica() const override { return *strategy_; }

  void visit_model_state([[maybe_unused]] StateVisitor visit) override {
    if constexpr (Stateful<M>) model_->visit_state(visit);
  }

  [[nodiscard]] Knobs knobs() const override { return knobs_of(strategy_->optimizer()); }
  void set_knobs(const Knobs& knobs) override { detail::set_knobs(strategy_->optimizer(), knobs); }

  void begin([[maybe_unused]] const StepOptions& options) override {
    if constexpr (Overlaps<S>) {
      strategy_->begin(options);
    } else {
      throw InvalidArgument("a Trainer cannot overlap with a strategy that has no begin and ready.");
    }
  }

  void ready([[maybe_unused]] Slot slot) override {
    if constexpr (Overlaps<S>) strategy_->ready(slot);
  }

  void accumulate(std::size_t samples) override { accumulator_.add(samples); }
  void finish_accumulating() override { accumulator_.finish(); }
  StepResult step(const StepOptions& options) override { return strategy_->step(options); }
  [[nodiscard]] bool stopping() const override { return strategy_->stopping(); }

  void before_evaluation() override {
    if constexpr (PreparesEvaluation<M>) model_->before_evaluation();
  }

  [[nodiscard]] std::optional<double> residual_norm() const override {
    std::optional<double> squares;
    strategy_->visit_state([&](const State& state) {
      if (state.name != "residual") return;
      squares = squares.value_or(0) + strategy_->parameters().device().template sum<double>(
                                          Square{}, read_only(state.values.as<float>()));
    });
    return squares ? std::optional(std::sqrt(*squares)) : std::nullopt;
  }

  [[nodiscard]] std::size_t element_bytes() const override { return sizeof(T); }

 private:
  M* model_;
  S* strategy_;
  Accumulator<T, D> accumulator_;
};

}  // namespace gradwire::detail
