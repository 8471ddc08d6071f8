#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string_view>

#include "gradwire/optim/schedule.hpp"
#include "gradwire/step/loss_scale.hpp"
#include "gradwire/train/reports.hpp"

namespace gradwire {

enum class Unit : std::uint8_t { steps, epochs };

struct TrainerOptions {
  std::optional<Count> epochs{};  ///< The default is 1, or as many as `steps` takes.
  Count batch_size = 64;          ///< The samples of one batch on one rank.
  Seed seed = 0;                  ///< Decides the order of the samples, and each batch's own seed.
  bool shuffle = true;
  /// Training leaves out the samples that do not fill the last step of a pass, and a stream's short batches.
  bool drop_last = false;

  /// Factors on the optimizer's rate, momentum and weight decay, which hold during a step.
  Schedule schedule{};
  Schedule momentum_schedule{};
  Schedule decay_schedule{};
  /// The unit of the three schedules above. Epochs come with their fraction.
  Unit schedule_unit = Unit::steps;
  /// Factors on `batch_size` and `replicas`. They decide the number of steps, so they always count epochs.
  Schedule batch_schedule{};
  Schedule replica_schedule{};
  std::optional<Count> replicas{};  ///< Only this many ranks, from rank 0 on, get batches to train on.
  RateScaling rate_scaling{};

  std::optional<Count> steps{};  ///< The limit on the steps of the whole run.
  /// The limit on an epoch's steps. Each epoch starts on freshly shuffled data.
  std::optional<Count> steps_per_epoch{};
  Count min_steps_per_epoch = 0;  ///< An epoch repeats the data until it has this many steps.
  /// The limit on the epochs of one `fit`. Schedules do not see it.
  std::optional<Count> epochs_per_run{};

  Count accumulate = 1;  ///< The number of batches in one step.
  std::optional<LossScaleOptions> loss_scale{};
  bool overlap = false;  ///< Calls the strategy's `begin` before each batch; see `BatchContext::ready`.
  std::optional<Count> evaluation_batch_size{};
  Count prefetch = 0;  ///< The batches of this many steps are loaded ahead, on a thread.
  /// Speed and latency leave out this many first steps of each epoch and evaluation.
  Count untimed_steps = 5;

  /// Is asked before each step. If it returns true on any rank, all end the run after that step, or within
  /// seconds where ranks step alone.
  std::function<bool()> stop_when{};
  /// In a `Swarm`: is asked before each step. If it returns true, this member's `fit` ends once all that it
  /// has learnt is shared. The others go on.
  std::function<bool()> leave_when{};
  /// These two are called on every rank, before any `Callback`.
  std::function<void(const StepReport&)> on_step{};
  std::function<void(const EpochReport&)> on_epoch{};
};

namespace detail {

/// Calls `visit(name, value, least)` on each count that ranks must share.
GRADWIRE_COLD inline void for_each_count(
    const TrainerOptions& o, FunctionRef<void(std::string_view, std::optional<Count>, int)> visit) {
  visit("epochs", o.epochs, 0);
  visit("batch_size", o.batch_size, 1);
  visit("replicas", o.replicas, 1);
  visit("steps", o.steps, 0);
  visit("steps_per_epoch", o.steps_per_epoch, 1);
  visit("min_steps_per_epoch", o.min_steps_per_epoch, 0);
  visit("epochs_per_run", o.epochs_per_run, 0);
  visit("accumulate", o.accumulate, 1);
  visit("drop_last", o.drop_last ? 1 : 0, 0);
  visit("evaluation_batch_size", o.evaluation_batch_size, 1);
}

GRADWIRE_COLD inline void validate(const TrainerOptions& options) {
  const auto require = [](std::string_view name, std::optional<Count> value, int least) {
    if (value) require_at_least(text("a Trainer's ", name), *value, least);
  };
  for_each_count(options, require);
  require("prefetch", options.prefetch, 0);
  require("untimed_steps", options.untimed_steps, 0);
  require_positive("the cap of rate_scaling", options.rate_scaling.cap);
  if (options.steps_per_epoch && *options.steps_per_epoch < options.min_steps_per_epoch)
    throw InvalidArgument("a Trainer's min_steps_per_epoch is above its steps_per_epoch.");
  if (options.overlap && options.accumulate > 1)
    throw InvalidArgument(
        "a Trainer cannot overlap while it accumulates: no gradient is final until the last batch.");
}

}  // namespace detail
}  // namespace gradwire
