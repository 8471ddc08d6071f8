#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <optional>

#include "gradwire/core/range.hpp"
#include "gradwire/train/options.hpp"
#include "gradwire/train/sampler.hpp"

namespace gradwire {

/// How far a run has come. Each field counts what is done, and is the same on all ranks.
struct Position {
  std::int64_t epoch = 0;
  std::int64_t step = 0;
  /// Passes over the data. An epoch has one, unless `min_steps_per_epoch` asks for more.
  std::int64_t pass = 0;

  // For gradwire's own use.
  std::int64_t steps_in_epoch = 0;
  std::int64_t passes_in_epoch = 0;
  std::int64_t steps_in_pass = 0;
  /// The samples of indexed data that all ranks together have taken.
  std::int64_t samples_in_pass = 0;

  bool operator==(const Position&) const = default;
};

namespace detail {

/// How much data one step takes.
struct BatchShape {
  std::size_t batch_size;
  std::size_t batches;  ///< The number of batches on each rank.
  int replicas;

  [[nodiscard]] std::size_t per_rank() const { return batch_size * batches; }
  [[nodiscard]] std::size_t samples() const { return per_rank() * static_cast<std::size_t>(replicas); }
};

/// Computes how much data each step takes, and where passes, epochs and the run end. All of that depends on
/// the position alone, so a prefetching thread and a resumed run come to the same steps.
class RunPlan {
 public:
  /// `samples` is unset for a stream. `options` must outlive the plan.
  RunPlan(const TrainerOptions& options, std::optional<std::size_t> samples, int ranks)
      : options_(&options), samples_(samples), ranks_(ranks) {}

  [[nodiscard]] const TrainerOptions& options() const { return *options_; }

  [[nodiscard]] int ranks() const { return ranks_; }

  /// Returns the plan for the same data under other options and on other ranks.
  [[nodiscard]] RunPlan with(const TrainerOptions& options, int ranks) const {
    return {options, samples_, ranks};
  }

  /// Returns -1 if only the steps are limited.
  [[nodiscard]] std::int64_t epochs() const { return options_->epochs.value_or(options_->steps ? -1 : 1); }

  [[nodiscard]] BatchShape shape_at(const Position& at) const {
    BatchShape shape = plain_shape();
    const auto scheduled = [&, this](std::string_view name, const Schedule& schedule, double plain,
                                     double most) {
      if (!schedule) return plain;
      const double factor = schedule(epochs_done(at), static_cast<double>(epochs()));
      require_not_negative(name, factor);
      return std::clamp(std::round(plain * factor), 1.0, most);
    };
    shape.batch_size =
        static_cast<std::size_t>(scheduled("the factor of batch_schedule", options_->batch_schedule,
                                           static_cast<double>(shape.batch_size), largest_batch));
    shape.replicas = static_cast<int>(
        scheduled("the factor of replica_schedule", options_->replica_schedule, shape.replicas, ranks_));
    return shape;
  }

  /// Includes the fraction of the present epoch. An epoch of unknown length counts as half done throughout.
  [[nodiscard]] double epochs_done(const Position& at) const {
    const auto share = [](auto part, auto all) {
      return static_cast<double>(part) / static_cast<double>(all);
    };
    if (!samples_ && !options_->steps_per_epoch) return static_cast<double>(at.epoch) + 0.5;
    double done = at.passes_in_epoch > 0 ? 1 : 0;
    if (samples_ && done == 0) done = std::min(1.0, share(at.samples_in_pass, pass_length()));
    if (options_->min_steps_per_epoch > 0)
      done = std::min(done, share(at.steps_in_epoch, options_->min_steps_per_epoch));
    if (const auto most = options_->steps_per_epoch) done = std::max(done, share(at.steps_in_epoch, *most));
    return static_cast<double>(at.epoch) + done;
  }

  void advance(Position& at) const {
    if (samples_) {
      at.samples_in_pass +=
          static_cast<std::int64_t>(samples_to_take(*samples_ - static_cast<std::size_t>(at.samples_in_pass),
                                                    shape_at(at).samples(), options_->drop_last));
    }
    count_step(at);
    end_pass_if_spent(at);
  }

  static void count_step(Position& at) {
    ++at.step;
    ++at.steps_in_epoch;
    ++at.steps_in_pass;
  }

  void end_pass_if_spent(Position& at) const {
    if (!samples_ || at.steps_in_pass == 0) return;
    const std::size_t least = options_->drop_last ? shape_at(at).samples() : 1;
    if (static_cast<std::size_t>(at.samples_in_pass) + least > *samples_) end_pass(at);
  }

  static void end_pass(Position& at) {
    at = {at.epoch, at.step, at.pass + 1, at.steps_in_epoch, at.passes_in_epoch + 1};
  }
  static void end_epoch(Position& at) {
    at = {at.epoch + 1, at.step, at.pass + (at.steps_in_pass > 0 ? 1 : 0)};
  }

  [[nodiscard]] bool epoch_over(const Position& at) const {
    return at.steps_in_epoch >= options_->steps_per_epoch.value_or(unlimited) ||
           (at.passes_in_epoch > 0 && at.steps_in_epoch >= options_->min_steps_per_epoch);
  }
  [[nodiscard]] bool has_step(const Position& at) const { return !epoch_over(at) && at.step < step_limit(); }
  [[nodiscard]] bool run_over(const Position& at) const {
    return (epochs() >= 0 && at.epoch >= epochs()) || (at.step >= step_limit() && !epoch_over(at));
  }

  /// Returns the number of the last step, or -1 if that is not known. For a stream it is an upper bound.
  GRADWIRE_COLD [[nodiscard]] std::int64_t last_step(Position at) const {
    if (epochs() < 0) return step_limit();
    if (!samples_ && !options_->steps_per_epoch) return options_->steps.value_or(-1);
    // A stream's epochs may have been shorter than the bound, which must not move.
    if (!samples_) at = {};
    const bool epochs_differ = options_->batch_schedule || options_->replica_schedule;
    while (!run_over(at)) {
      const Position start = at;
      while (has_step(at)) advance(at);
      end_epoch(at);
      if (epochs_differ || start.steps_in_epoch > 0) continue;
      const std::int64_t each = at.step - start.step, left = epochs() - at.epoch;
      return left > (step_limit() - at.step) / each ? step_limit() : at.step + left * each;
    }
    return at.step;
  }

 private:
  static constexpr std::int64_t unlimited = std::numeric_limits<std::int64_t>::max();
  static constexpr std::int64_t largest_batch = std::int64_t{1} << 31;

  [[nodiscard]] std::int64_t step_limit() const { return options_->steps.value_or(unlimited); }

  /// The number of samples that the steps of a pass have room for.
  [[nodiscard]] std::size_t pass_length() const {
    const std::size_t step = plain_shape().samples(), all = samples_.value_or(0);
    return options_->drop_last ? std::max(all / step * step, step) : round_up(all, step);
  }

  [[nodiscard]] BatchShape plain_shape() const {
    const std::int64_t batch_size = std::min<std::int64_t>(options_->batch_size, largest_batch);
    return {static_cast<std::size_t>(batch_size),
            static_cast<std::size_t>(
                std::min<std::int64_t>(options_->accumulate, 512 * largest_batch / batch_size)),
            static_cast<int>(std::min<std::int64_t>(options_->replicas.value_or(ranks_), ranks_))};
  }

  const TrainerOptions* options_;
  std::optional<std::size_t> samples_;
  int ranks_;
};

}  // namespace detail
}  // namespace gradwire
