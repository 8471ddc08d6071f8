#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <memory>
#include <numeric>
#include <optional>
#include <span>
#include <utility>

#include "gradwire/train/epoch_stats.hpp"
#include "gradwire/train/learner.hpp"
#include "gradwire/train/schedule_clock.hpp"

namespace gradwire::detail {

class Stopwatch {
 public:
  using Clock = std::chrono::steady_clock;

  [[nodiscard]] Clock::time_point last() const { return last_; }
  /// Returns the seconds since the last lap.
  double lap() {
    const Clock::time_point before = std::exchange(last_, Clock::now());
    return Seconds(last_ - before).count();
  }

 private:
  Clock::time_point last_ = Clock::now();
};

/// The scores and metrics that the model has reported for some batches.
struct BatchResults {
  ScoreSums scores;
  Tally metrics;
};

/// Runs one step: its batches through the model, and the gradients through the strategy, under the schedules.
class Stepper {
 public:
  /// The place of one rank's batches in a run.
  struct Place {
    const RunPlan& plan;
    const Position& at;
    int data_rank;
    std::int64_t last_step;
  };

  /// Both arguments must outlive the stepper.
  GRADWIRE_COLD Stepper(Learner& learner, const TrainerOptions& options)
      : learner_(&learner),
        options_(&options),
        status_(&learner.replica().parameters.status()),
        loss_scale_(options.loss_scale.value_or(LossScaleOptions{.initial = 1, .dynamic = false})) {
    const Knobs knobs = strategy().knobs();
    if (options.momentum_schedule && !knobs.momentum)
      throw InvalidArgument("a Trainer got a momentum_schedule, but its optimizer has no momentum or betas.");
    if (options.decay_schedule && !knobs.weight_decay)
      throw InvalidArgument("a Trainer got a decay_schedule, but its optimizer has no weight_decay.");
  }

  /// Takes a step, even without batches. Only if `fetch` returns nullopt is there no step and no report.
  std::optional<StepReport> train(const Place& place, BatchSource& data,
                                  FunctionRef<std::optional<std::span<const std::size_t>>()> fetch,
                                  FunctionRef<bool()> wants_to_stop, BatchResults& results) {
    Stopwatch watch;
    StepReport report{.epoch = place.at.epoch + 1,
                      .step = place.at.step + 1,
                      .steps = place.last_step,
                      .loss_scale = loss_scale_.value(),
                      .start = watch.last()};
    const auto fetched = fetch();
    if (!fetched) return std::nullopt;
    const std::span<const std::size_t> batches = *fetched;
    StepOptions options{.samples = 0, .loss_scale = report.loss_scale};
    for (std::size_t i = 0; i < batches.size(); ++i) options.samples += data.count_of(i);
    report.seconds.loading = watch.lap();

    learner_->traces().buffers().keep_before_forward();
    const std::int64_t counted = status_->counted_steps;
    if (options_->overlap) strategy().begin(options);
    learner_->timed([&, this] {
      run_batches(data, batches, derive(options_->seed, place.at.step, place.data_rank), true, results);
      if (options_->accumulate > 1) learner_->finish_accumulating();
    });
    report.seconds.computing = watch.lap();

    options.samples = report.count = static_cast<std::int64_t>(results.scores.count());
    options.stop = wants_to_stop();
    report.result = scheduled_step(place, options, report.lr);
    if (status_->counted_steps == counted)
      // A user's strategy does not do this itself.
      learner_->traces().conclude(options, report.result);
    loss_scale_.update(report.result);
    if (!is_finite(report.result.grad_norm) && has_failed(most_failed_steps))
      report_divergence(text("the gradients of ", status_->failed_steps, " steps in a row, up to step ",
                             report.step, ", were not finite"));
    // On a GPU, backward has only been queued, and the strategy has waited for the rest of it.
    const double in_step = watch.lap();
    const double of_backward =
        std::clamp(learner_->device_seconds() - report.seconds.computing, 0.0, in_step);
    report.seconds.computing += of_backward;
    report.seconds.exchanging = in_step - of_backward;
    report.samples = static_cast<std::int64_t>(results.scores.samples);
    report.loss = results.scores.loss / std::max(results.scores.count(), 1.0);
    return report;
  }

  void run_batches(BatchSource& data, std::span<const std::size_t> batches, std::uint64_t seed, bool training,
                   BatchResults& results) {
    const auto ready = [&](Slot slot) { strategy().ready(slot); };
    for (std::size_t i = 0; i < batches.size(); ++i) {
      Tally ignored;
      const bool counts = batches[i] > 0, learns = training && counts;
      auto count = static_cast<std::int64_t>(data.count_of(i));
      std::optional<Count> stated;
      const auto set_count = [&](Count given) {
        require_at_least("a batch's count", given, 0);
        if (learns && options_->overlap && given != count) strategy().set_samples(given);
        stated = count = given;
      };
      BatchContext context{learns ? loss_scale_.value() : 1, derive(seed, i),
                           counts ? results.metrics : ignored, ready, set_count};
      BatchScore batch_score = learns ? data.train(i, context) : data.evaluate(i, context);
      if (batch_score.count) set_count(*batch_score.count);
      batch_score.count = stated;
      if (counts) results.scores.add(batches[i], count, batch_score);
      if (learns && options_->accumulate > 1) learner_->accumulate(static_cast<std::size_t>(count));
    }
  }

  /// Whether the last `limit` steps had gradients that were not finite. A dynamic loss scale causes such
  /// steps on purpose, and throws by itself when it can do no more.
  [[nodiscard]] bool has_failed(std::int64_t limit) const {
    return status_->failed_steps >= limit && !(options_->loss_scale && options_->loss_scale->dynamic);
  }

  GRADWIRE_COLD [[noreturn]] static void report_divergence(std::string_view finding) {
    throw Error(text(finding, ". The model has diverged, or its input holds an inf or a NaN."));
  }

  /// The optimizer's settings without the schedules, within a step too.
  [[nodiscard]] Knobs plain_knobs() const { return plain_ ? *plain_ : strategy().knobs(); }
  [[nodiscard]] ScheduleClock& clock() { return clock_; }
  [[nodiscard]] LossScale& loss_scale() { return loss_scale_; }

 private:
  static constexpr std::int64_t most_failed_steps = 10;

  [[nodiscard]] StrategyInterface& strategy() const { return learner_->strategy(); }

  /// Where rounds end by the clock, the number of steps says nothing of how far the epochs have come.
  [[nodiscard]] double time_in_steps(const Place& place) const {
    const auto epochs = static_cast<double>(place.plan.epochs());
    if (epochs <= 0 || !strategy().steps_per_timed_round()) return clock_.time_at(place.at.step);
    const double of_steps =
        options_->steps ? static_cast<double>(place.at.step) / static_cast<double>(*options_->steps) : 0;
    return std::max(of_steps, place.plan.epochs_done(place.at) / epochs) * clock_.length();
  }

  /// Applies the schedules for this step only, since the optimizer's settings are the user's between steps.
  StepResult scheduled_step(const Place& place, const StepOptions& options, double& lr) {
    const RunPlan& plan = place.plan;
    const bool in_steps = options_->schedule_unit == Unit::steps;
    const double now = in_steps ? time_in_steps(place) : plan.epochs_done(place.at);
    const auto factor = [&](const Schedule& schedule) {
      return schedule ? schedule(now, in_steps ? clock_.length() : static_cast<double>(plan.epochs())) : 1;
    };

    const Knobs plain = strategy().knobs();
    Knobs knobs = plain;
    knobs.lr = options_->rate_scaling(plain.lr * factor(options_->schedule), plan.shape_at(place.at).replicas,
                                      plan.ranks());
    if (plain.momentum.value_or(0) > 0) {
      // At exactly 0 an optimizer may take another formula, which leaves its velocity behind.
      const double momentum = plain.momentum.value_or(0) * factor(options_->momentum_schedule);
      knobs.momentum = momentum == 0 ? double{std::numeric_limits<float>::min()} : momentum;
    }
    if (knobs.weight_decay) *knobs.weight_decay *= factor(options_->decay_schedule);

    plain_ = plain;
    const auto restore = [&, this](StrategyInterface* scheduled) {
      scheduled->set_knobs(plain);
      plain_.reset();
    };
    const std::unique_ptr<StrategyInterface, decltype(restore)> restorer(&strategy(), restore);
    strategy().set_knobs(knobs);
    lr = strategy().knobs().lr;
    return strategy().step(options);
  }

  Learner* learner_;
  const TrainerOptions* options_;
  WeightStatus* status_;
  LossScale loss_scale_;
  ScheduleClock clock_;
  std::optional<Knobs> plain_;  ///< Within a step.
};

}  // namespace gradwire::detail
