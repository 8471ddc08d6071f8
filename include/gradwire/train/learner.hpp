#pragma once

#include <cmath>
#include <cstddef>
#include <optional>
#include <span>
#include <utility>

#include "gradwire/device/arithmetic.hpp"
#include "gradwire/step/accumulator.hpp"
#include "gradwire/step/buffer_backup.hpp"
#include "gradwire/strategy/replica.hpp"
#include "gradwire/strategy/server/connection.hpp"

namespace gradwire::detail {

/// The training loop's view of a model and its device, together with the strategy that trains the model.
class Learner {
 public:
  Learner(Replica replica, StepTraces traces) : replica_(std::move(replica)), traces_(std::move(traces)) {}
  virtual ~Learner() = default;

  [[nodiscard]] const Replica& replica() const { return replica_; }
  [[nodiscard]] StrategyInterface& strategy() const { return *replica_; }
  [[nodiscard]] const StepTraces& traces() const { return traces_; }

  /// Runs `work`. Once the device has done what that has queued, `device_seconds` says how long it took.
  virtual void timed(FunctionRef<void()> work) = 0;
  [[nodiscard]] virtual double device_seconds() const = 0;

  virtual void visit_model_state(StateVisitor visit) = 0;
  virtual void accumulate(std::size_t samples) = 0;
  virtual void finish_accumulating() = 0;
  virtual void before_evaluation() = 0;
  [[nodiscard]] virtual std::size_t element_bytes() const = 0;
  /// Returns the norm of this rank's error-feedback residual, if the strategy keeps one. A rank that has a
  /// share of its host's gives an estimate for the whole.
  [[nodiscard]] virtual std::optional<double> residual_norm() const = 0;

 private:
  Replica replica_;
  StepTraces traces_;
};

template <class M>
concept PreparesEvaluation = requires(M model) { model.before_evaluation(); };

template <class M, Real T, Device D>
class LearnerOf final : public Learner {
 public:
  LearnerOf(M& model, const Replica& strategy, const Parameters<T, D>& parameters)
      : Learner(strategy, StepTraces(parameters)),
        model_(&model),
        device_(parameters.device()),
        timer_(device_),
        accumulator_(parameters) {}

  void timed(FunctionRef<void()> work) override {
    timer_.start();
    work();
    timer_.stop();
  }
  [[nodiscard]] double device_seconds() const override { return timer_.seconds(); }

  void visit_model_state([[maybe_unused]] StateVisitor visit) override {
    if constexpr (Stateful<M>) model_->visit_state(visit);
  }

  void accumulate(std::size_t samples) override { accumulator_.add(samples); }
  void finish_accumulating() override { accumulator_.finish(); }

  void before_evaluation() override {
    if constexpr (PreparesEvaluation<M>) model_->before_evaluation();
  }

  [[nodiscard]] std::size_t element_bytes() const override { return sizeof(T); }

  [[nodiscard]] std::optional<double> residual_norm() const override {
    std::optional<double> squares;
    strategy().visit_own_state([&](const State& state) {
      if (state.name != "residual") return;
      const std::span<const float> values = state.values.as<float>();
      squares = squares.value_or(0) + (state.on_device ? device_.template sum<double>(Square{}, values)
                                                       : sum_of_squares(Host(), values));
    });
    if (!squares) return std::nullopt;
    const int hosts = strategy().compressing_hosts();
    return std::sqrt(hosts > 0 ? *squares * replica().world.size() / hosts : *squares);
  }

 private:
  M* model_;
  D device_;
  typename D::Timer timer_;
  Accumulator<T, D> accumulator_;
};

}  // namespace gradwire::detail
