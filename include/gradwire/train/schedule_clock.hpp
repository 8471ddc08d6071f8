#pragma once

#include <cstdint>

#include "gradwire/core/state.hpp"
#include "gradwire/train/run_plan.hpp"

namespace gradwire::detail {

/// The time of schedules that count steps. It counts steps of the size that the run began with, so that a
/// resume with another batch size or number of ranks moves neither the rate nor where the schedule ends.
class ScheduleClock {
 public:
  /// Call it at the start of a `fit` that will take the run from `at` to `last_step`.
  GRADWIRE_COLD void start(const RunPlan& plan, const Position& at, std::int64_t last_step) {
    const TrainerOptions& options = plan.options();
    const StepSize size{options.batch_size, options.accumulate, options.replicas.value_or(plan.ranks()),
                        plan.ranks()};
    if (at.step == 0 || plan_.first.batch_size == 0) {
      plan_ = {size, size, last_step};
      line_ = {0, 0, 1, static_cast<double>(last_step)};
    }
    if (size == plan_.present && last_step == plan_.last_step) return;

    TrainerOptions first = options;
    first.batch_size = plan_.first.batch_size;
    first.accumulate = plan_.first.accumulate;
    first.replicas = plan_.first.replicas;
    validate(first);
    require_at_least("the ranks that a run began with", plan_.first.ranks, 1);
    const auto time_left =
        static_cast<double>(plan.with(first, static_cast<int>(plan_.first.ranks)).last_step(at) - at.step);
    const auto steps_left = static_cast<double>(last_step - at.step);
    const double now = time_at(at.step);
    line_ = {static_cast<double>(at.step), now, steps_left > 0 ? time_left / steps_left : 1,
             last_step < 0 ? -1 : now + time_left};
    plan_ = {plan_.first, size, last_step};
  }

  [[nodiscard]] double time_at(std::int64_t step) const {
    return line_.time + (static_cast<double>(step) - line_.step) * line_.time_per_step;
  }

  /// Returns the time at which the run ends, or -1 if that is not known.
  [[nodiscard]] double length() const { return line_.length; }

  void visit_state(StateVisitor visit) {
    visit(
        stored_as(Storage::zero_if_absent, state_of_fields<std::int64_t>("step_sizes", plan_, Spread::same)));
    visit(stored_as(Storage::zero_if_absent, state_of_fields<double>("schedule_clock", line_, Spread::same)));
  }

 private:
  struct StepSize {
    std::int64_t batch_size = 0, accumulate = 0, replicas = 0, ranks = 0;
    bool operator==(const StepSize&) const = default;
  };

  struct Plan {
    StepSize first, present;
    std::int64_t last_step = 0;
  };

  /// The time is `time` at `step`, and goes on evenly from there.
  struct Line {
    double step = 0, time = 0, time_per_step = 1, length = -1;
  };

  Plan plan_;
  Line line_;
};

}  // namespace gradwire::detail
