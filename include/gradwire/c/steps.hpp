#pragma once

// The calls of the C interface on a strategy that has been made.

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <optional>

#include "gradwire/c/handles.hpp"

namespace gradwire::detail::c {

/// A call whose first argument is a strategy.
class StrategyCall : public Entry {
 public:
  StrategyCall(const char* name, gradwire_strategy* strategy, gradwire_error* error)
      : Entry(name, error), strategy_(strategy) {}

  [[nodiscard]] gradwire_strategy& strategy() const { return required(strategy_, "the strategy"); }
  [[nodiscard]] const Replica& replica() const { return strategy().replica(); }

  /// A trainer that looks only at `applied` thus makes no update after an error.
  gradwire_status run_step(gradwire_step_result* result, FunctionRef<StepResult()> step) const noexcept {
    StepResult made;
    const gradwire_status status = run([&] { made = step(); });
    if (result != nullptr)
      *result = {made.applied, made.drift.has_value(), made.grad_norm, made.samples, made.bytes_sent};
    return status;
  }

 private:
  gradwire_strategy* strategy_;
};

inline StepOptions step_options(std::int64_t samples, const gradwire_step_options* options) {
  const gradwire_step_options given = or_defaults(options);
  const bool is_unset = given.loss_scale == 0 && is_finite(given.loss_scale);
  return {samples, is_unset ? 1 : given.loss_scale, given.skip, given.stop};
}

/// One setting among the knobs of a strategy's inner or outer optimizer.
class Knob {
 public:
  Knob(const StrategyCall& call, gradwire_setting setting) : strategy_(call.strategy()), setting_(setting) {
    call.require_among(setting, GRADWIRE_LR, GRADWIRE_OUTER_MOMENTUM, "gradwire_setting");
    const std::optional<Knobs> knobs = strategy_.knobs(is_outer());
    if (!knobs)
      call.refuse(is_outer() ? "finds no outer optimizer." : "finds no optimizer in a gradient sync.");
    knobs_ = *knobs;
    if (address() == nullptr) call.refuse("finds no such setting in this optimizer.");
  }

  [[nodiscard]] double get() { return *address(); }
  void set(double value) {
    *address() = value;
    strategy_.set_knobs(is_outer(), knobs_);
  }

 private:
  [[nodiscard]] bool is_outer() const { return setting_ >= GRADWIRE_OUTER_LR; }

  double* address() {
    if (setting_ == GRADWIRE_LR || setting_ == GRADWIRE_OUTER_LR) return &knobs_.lr;
    std::optional<double>& knob = setting_ == GRADWIRE_WEIGHT_DECAY ? knobs_.weight_decay : knobs_.momentum;
    return knob ? &*knob : nullptr;
  }

  gradwire_strategy& strategy_;
  gradwire_setting setting_;
  Knobs knobs_;
};

// NOLINTBEGIN(misc-definitions-in-headers): only the file with GRADWIRE_IMPLEMENTATION includes this
extern "C" {

gradwire_status gradwire_average(gradwire_strategy* sync, int64_t samples,
                                 const gradwire_step_options* options, gradwire_step_result* result,
                                 gradwire_error* error) {
  const StrategyCall call(__func__, sync, error);
  return call.run_step(result, [&] {
    if (call.strategy().has_optimizer())
      call.refuse("got a strategy that updates the weights itself. Call gradwire_step.");
    return call.strategy().step(step_options(samples, options));
  });
}

gradwire_status gradwire_step(gradwire_strategy* strategy, int64_t samples,
                              const gradwire_step_options* options, gradwire_step_result* result,
                              gradwire_error* error) {
  const StrategyCall call(__func__, strategy, error);
  return call.run_step(result, [&] {
    if (!call.strategy().has_optimizer())
      call.refuse("got a gradient sync, which has no optimizer. Call gradwire_average, and then yours.");
    return call.strategy().step(step_options(samples, options));
  });
}

gradwire_status gradwire_begin(gradwire_strategy* strategy, int64_t samples,
                               const gradwire_step_options* options, gradwire_error* error) {
  const StrategyCall call(__func__, strategy, error);
  return call.run([&] { call.strategy().begin(step_options(samples, options)); });
}

gradwire_status gradwire_set_samples(gradwire_strategy* strategy, int64_t samples, gradwire_error* error) {
  const StrategyCall call(__func__, strategy, error);
  return call.run([&] { call.replica()->set_samples(samples); });
}

gradwire_status gradwire_ready(gradwire_strategy* strategy, size_t slot, gradwire_error* error) {
  const StrategyCall call(__func__, strategy, error);
  return call.run([&] { call.strategy().ready({slot}); });
}

gradwire_status gradwire_flush(gradwire_strategy* strategy, gradwire_step_result* result,
                               gradwire_error* error) {
  const StrategyCall call(__func__, strategy, error);
  return call.run_step(result, [&] { return call.replica()->flush(); });
}

gradwire_status gradwire_settle(gradwire_strategy* strategy, gradwire_error* error) {
  const StrategyCall call(__func__, strategy, error);
  return call.run([&] { call.replica()->settle(); });
}

gradwire_status gradwire_unsettle(gradwire_strategy* strategy, gradwire_error* error) {
  const StrategyCall call(__func__, strategy, error);
  return call.run([&] { call.replica()->unsettle(); });
}

gradwire_status gradwire_broadcast_weights(gradwire_strategy* strategy, gradwire_error* error) {
  const StrategyCall call(__func__, strategy, error);
  return call.run([&] { call.replica()->broadcast_weights(); });
}

gradwire_status gradwire_average_buffers(gradwire_strategy* strategy, bool contribute,
                                         gradwire_error* error) {
  const StrategyCall call(__func__, strategy, error);
  return call.run([&] { average_buffers(call.replica(), contribute); });
}

gradwire_status gradwire_set(gradwire_strategy* strategy, gradwire_setting setting, double value,
                             gradwire_error* error) {
  const StrategyCall call(__func__, strategy, error);
  return call.run([&] {
    if (!is_finite(value) || std::abs(value) > double{std::numeric_limits<float>::max()})
      call.refuse(text("got ", value, ", which is no finite float."));
    Knob(call, setting).set(value);
  });
}

gradwire_status gradwire_get(gradwire_strategy* strategy, gradwire_setting setting, double* value,
                             gradwire_error* error) {
  const StrategyCall call(__func__, strategy, error);
  return call.run([&] { call.required(value, "the value") = Knob(call, setting).get(); });
}

int64_t gradwire_steps(const gradwire_strategy* strategy) {
  return read_or(strategy, int64_t{-1},
                 [](const gradwire_strategy& known) { return known.replica()->steps(); });
}
int64_t gradwire_bytes_sent(const gradwire_strategy* strategy) {
  return read_or(strategy, int64_t{-1},
                 [](const gradwire_strategy& known) { return known.replica()->bytes_sent(); });
}
bool gradwire_stopping(const gradwire_strategy* strategy) {
  return read_or(strategy, false, [](const gradwire_strategy& known) { return known.stopping(); });
}
bool gradwire_is_server(const gradwire_strategy* strategy) {
  return read_or(strategy, false,
                 [](const gradwire_strategy& known) { return known.replica()->is_server(); });
}

gradwire_status gradwire_serve(gradwire_strategy* strategy, gradwire_error* error) {
  const StrategyCall call(__func__, strategy, error);
  return call.run([&] { call.replica()->serve(); });
}

gradwire_world* gradwire_workers(gradwire_strategy* strategy) {
  return strategy != nullptr ? strategy->workers : nullptr;
}

}  // extern "C"
// NOLINTEND(misc-definitions-in-headers)

}  // namespace gradwire::detail::c
