#pragma once

// The loop's view of a model and its strategy. This is all that is instantiated per strategy.

#include <cstddef>
#include <memory>

#include "gradwire/step/accumulator.hpp"
#include "gradwire/step/buffer_backup.hpp"
#include "gradwire/strategy/any_strategy.hpp"

namespace gradwire::detail {

class Learner {
 public:
  virtual ~Learner() = default;

  [[nodiscard]] virtual Steering& strategy() = 0;
  [[nodiscard]] virtual const StepTraces& traces() const = 0;
  virtual void visit_model_state(StateVisitor visit) = 0;
  virtual void accumulate(std::size_t samples) = 0;
  virtual void finish_accumulating() = 0;
  virtual void before_evaluation() = 0;
  [[nodiscard]] virtual std::size_t element_bytes() const = 0;
};

template <class M>
concept PreparesEvaluation = requires(M model) { model.before_evaluation(); };

template <class M, Strategy S, Real T, Device D>
class LearnerOf final : public Learner {
 public:
  LearnerOf(M& model, S& strategy, const Parameters<T, D>& parameters)
      : model_(&model), accumulator_(parameters), traces_(parameters) {
    if constexpr (ErasedStrategy<S>) {
      strategy_ = &strategy.steering();
    } else {
      own_steering_ = std::make_unique<SteeringOf<S>>(strategy);
      strategy_ = own_steering_.get();
    }
  }

  [[nodiscard]] Steering& strategy() override { return *strategy_; }
  [[nodiscard]] const StepTraces& traces() const override { return traces_; }

  void visit_model_state([[maybe_unused]] StateVisitor visit) override {
    if constexpr (Stateful<M>) model_->visit_state(visit);
  }

  void accumulate(std::size_t samples) override { accumulator_.add(samples); }
  void finish_accumulating() override { accumulator_.finish(); }

  void before_evaluation() override {
    if constexpr (PreparesEvaluation<M>) model_->before_evaluation();
  }

  [[nodiscard]] std::size_t element_bytes() const override { return sizeof(T); }

 private:
  M* model_;
  std::unique_ptr<Steering> own_steering_;
  Steering* strategy_ = nullptr;
  Accumulator<T, D> accumulator_;
  StepTraces traces_;
};

}  // namespace gradwire::detail
