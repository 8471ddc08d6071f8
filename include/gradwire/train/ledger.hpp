#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "gradwire/core/state.hpp"
#include "gradwire/train/drifts.hpp"
#include "gradwire/train/feed.hpp"
#include "gradwire/train/pace.hpp"

namespace gradwire::detail {

/// Sums, not means, so that short batches and idle ranks weigh what they should.
struct ScoreSums {
  double samples = 0, loss = 0;
  double scored = 0, correct = 0;

  void add(std::size_t count, const Outcome& outcome) {
    const auto more = static_cast<double>(count);
    merge({more, more * outcome.loss, outcome.correct ? more : 0, outcome.correct.value_or(0)});
  }

  void merge(const ScoreSums& other) {
    *this = {samples + other.samples, loss + other.loss, scored + other.scored, correct + other.correct};
  }

  /// With what else `tally` holds. All ranks call this together.
  GRADWIRE_COLD [[nodiscard]] Metrics over_all_ranks(AnyBackend& world, Tally tally) const {
    tally.count("samples", samples);
    if (samples > 0) tally.add("loss", loss / samples, static_cast<std::int64_t>(samples));
    if (scored > 0) tally.count("accuracy", correct);  // A whole number, until it is divided below.
    Metrics metrics = tally.over_all_ranks(world);
    if (metrics.values.contains("accuracy"))
      metrics.values["accuracy"] = metrics.accuracy /= static_cast<double>(metrics.samples);
    return metrics;
  }
};

/// Adds the model's own metrics. All ranks call this together.
GRADWIRE_COLD inline Metrics with_own(AnyBackend& world, Metrics metrics, const Tally& tally) {
  NamedValues own = tally.over_all_ranks(world).values;
  metrics.values.merge(own);
  if (own.empty()) return metrics;
  throw InvalidArgument(text("the model reports a metric ", in_quotes(own.begin()->first),
                             ", and so does Trainer. Give it another name."));
}

/// What one rank notes of the steps of an epoch. A checkpoint keeps the sums, but not the latencies, the
/// drifts or the model's own metrics.
class Ledger {
 public:
  explicit Ledger(Count untimed_steps) : pace_(untimed_steps) {}

  void add(const StepReport& step, const ScoreSums& scores, const Tally& own_metrics) {
    last_ = step;
    pace_.add(step.samples, step.seconds.all());
    times_ += step.seconds;
    costs_.seconds += step.seconds.all();
    add_traffic(step.result);
    if (!is_finite(step.result.grad_norm)) costs_.skipped_steps += 1;
    if (!step.result.applied) return;
    applied_.steps += 1;
    applied_.norms += step.result.grad_norm;
    scores_.merge(scores);
    own_metrics_.merge(own_metrics);
  }

  void add_traffic(const StepResult& result) {
    costs_.bytes_sent += static_cast<double>(result.bytes_sent);
    if (result.drift) drifts_.add(*result.drift);
  }

  void add_seconds(double seconds) { costs_.seconds += seconds; }

  /// With those of the epochs before.
  [[nodiscard]] Totals totals() const {
    return {before_.seconds + costs_.seconds, before_.bytes_sent + costs_.bytes_sent,
            before_.skipped_steps + costs_.skipped_steps};
  }

  [[nodiscard]] Ledger of_next_epoch(Count untimed_steps) const {
    Ledger next(untimed_steps);
    next.before_ = totals();
    return next;
  }

  /// All ranks call this together. A dense step would send `dense_bytes`.
  GRADWIRE_COLD [[nodiscard]] Metrics over_all_ranks(AnyBackend& world, double dense_bytes,
                                                     std::optional<double> residual_norm) const {
    Tally tally = drifts_.tally();
    const Totals all = totals();
    const std::array<std::pair<const char*, double>, 9> means{
        {{"seconds", costs_.seconds},
         {"loading_seconds", times_.loading},
         {"computing_seconds", times_.computing},
         {"exchanging_seconds", times_.exchanging},
         {"bytes_sent", costs_.bytes_sent},
         {"skipped_steps", costs_.skipped_steps},
         {"total_seconds", all.seconds},
         {"total_bytes_sent", all.bytes_sent},
         {"steps", applied_.steps + costs_.skipped_steps + drifts_.dropped()}}};
    for (const auto& [name, value] : means) tally.add(name, value);
    if (residual_norm) tally.add("residual_norm", *residual_norm);
    if (applied_.steps > 0) tally.add("grad_norm", applied_.norms / applied_.steps);
    if (last_ && world.rank() == 0) {
      tally.add("lr", last_->lr);
      tally.add("loss_scale", last_->loss_scale);
    }
    Metrics metrics = scores_.over_all_ranks(world, std::move(tally));
    NamedValues& values = metrics.values;
    values.merge(pace_.over_all_ranks(world));
    values.try_emplace("grad_norm", not_a_number());
    if (values["bytes_sent"] > 0 && dense_bytes > 0)
      values["compression"] = dense_bytes * values["steps"] / values["bytes_sent"];
    values.merge(slowest_rank(world));
    if (metrics.samples == 0) values["loss"] = metrics.loss = not_a_number();
    return with_own(world, std::move(metrics), own_metrics_);
  }

  /// `results` is how the ranks' results of a step relate.
  void visit_state(StateVisitor visit, Spread results) {
    visit(state_of_fields<double>("scores", scores_, Spread::summed));
    visit(state_of_fields<double>("applied", applied_, results));
    visit(state_of_fields<double>("times", times_, Spread::averaged));
    visit(state_of_fields<double>("costs", costs_, Spread::averaged));
    visit(state_of_fields<double>("costs_before", before_, Spread::averaged));
  }

 private:
  /// The one that took longest to load and compute, and so kept the others waiting.
  [[nodiscard]] NamedValues slowest_rank(AnyBackend& world) const {
    std::vector<double> busy(static_cast<std::size_t>(world.size()));
    world.all_gather(std::array{times_.loading + times_.computing}, busy);
    const auto slowest = std::ranges::max_element(busy);
    return {{"slowest_rank", static_cast<double>(slowest - busy.begin())},
            {"slowest_rank_seconds", *slowest}};
  }

  struct Applied {
    double steps = 0, norms = 0;
  };

  ScoreSums scores_;
  Applied applied_;
  Times times_;
  Totals costs_, before_;
  Tally own_metrics_;
  Drifts drifts_;
  Pace pace_;
  std::optional<StepReport> last_;
};

}  // namespace gradwire::detail
