#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "gradwire/core/state.hpp"
#include "gradwire/train/batch_source.hpp"
#include "gradwire/train/drift_stats.hpp"
#include "gradwire/train/pace.hpp"

namespace gradwire::detail {

/// Holds sums rather than means, so that short batches and idle ranks get their right weight.
struct ScoreSums {
  double samples = 0, loss = 0;
  double scored = 0, correct = 0;
  /// Is stored as a difference, so that a checkpoint without it counts its samples.
  double count_beyond_samples = 0;

  [[nodiscard]] double count() const { return samples + count_beyond_samples; }

  /// Adds a batch of `rows` samples. Its score is ignored if its `count` is 0.
  void add(std::size_t rows, std::int64_t count, const BatchScore& batch_score) {
    const auto more = static_cast<double>(rows), weight = static_cast<double>(count);
    merge({more, count > 0 ? weight * batch_score.loss : 0,
           batch_score.correct && count > 0 ? static_cast<double>(batch_score.count.value_or(rows)) : 0,
           count > 0 ? batch_score.correct.value_or(0) : 0, weight - more});
  }

  void merge(const ScoreSums& other) {
    *this = {samples + other.samples, loss + other.loss, scored + other.scored, correct + other.correct,
             count_beyond_samples + other.count_beyond_samples};
  }

  /// Adds the sums to `tally`, in the form that `metrics_of_scores` expects.
  GRADWIRE_COLD void add_to(Tally& tally) const {
    tally.count("samples", samples);
    tally.count("scored", scored);
    if (count() > 0) tally.add("loss", loss / count(), static_cast<std::int64_t>(count()));
    if (scored > 0) tally.count("accuracy", correct);  // It is divided once ranks have added it up.
  }

  void visit_state(StateVisitor visit) {
    std::array sums{samples, loss, scored, correct};
    visit(loose_state("scores", sums, Spread::summed));
    visit(stored_as(Storage::zero_if_absent,
                    loose_state("count", std::span(&count_beyond_samples, 1), Spread::summed)));
    *this = {sums[0], sums[1], sums[2], sums[3], count_beyond_samples};
  }
};

/// Turns the reduced values of a tally that `ScoreSums::add_to` has filled into metrics.
GRADWIRE_COLD inline Metrics metrics_of_scores(NamedValues values) {
  Metrics metrics = metrics_of(std::move(values));
  const double scored = metrics.values.extract("scored").mapped();
  if (scored > 0) metrics.values["accuracy"] = metrics.accuracy /= scored;
  if (metrics.samples > 0 && !metrics.values.contains("loss"))
    metrics.values["loss"] = metrics.loss = not_a_number();
  return metrics;
}

/// Adds the model's `own` metrics to the Trainer's, and throws if a name stands in both.
GRADWIRE_COLD inline Metrics with_own(Metrics metrics, NamedValues own) {
  metrics.values.merge(own);
  if (own.empty()) return metrics;
  throw InvalidArgument(text("the model reports a metric ", in_quotes(own.begin()->first),
                             ", and so does Trainer. Give it another name."));
}

/// One rank's statistics of the steps of an epoch. A checkpoint keeps all of them but the latencies.
class EpochStats {
 public:
  explicit EpochStats(Count untimed_steps) : pace_(untimed_steps) {}

  void add(const StepReport& step, const ScoreSums& scores, const Tally& own_metrics) {
    last_ = {step.lr, step.loss_scale};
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

  /// Returns the totals of this epoch and of all before it.
  [[nodiscard]] Totals totals() const {
    return {before_.seconds + costs_.seconds, before_.bytes_sent + costs_.bytes_sent,
            before_.skipped_steps + costs_.skipped_steps};
  }

  [[nodiscard]] EpochStats of_next_epoch(Count untimed_steps) const {
    EpochStats next(untimed_steps);
    next.before_ = totals();
    return next;
  }

  /// All ranks call this together. `dense_bytes` is what an uncompressed step would send.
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
    if (world.swarm()) tally.count("members");
    if (residual_norm) tally.add("residual_norm", *residual_norm);
    if (applied_.steps > 0) tally.add("grad_norm", applied_.norms / applied_.steps);
    if (last_ && world.rank() == 0) {
      tally.add("lr", last_->lr);
      tally.add("loss_scale", last_->loss_scale);
    }
    scores_.add_to(tally);
    Packet busy;
    busy.put(times_.loading + times_.computing);
    auto [scores, speed, slowest, own] = reduce_metrics(
        world, std::array{tally.part(), pace_.part(), MetricPart{busy, slowest_rank}, own_metrics_.part()});
    Metrics metrics = metrics_of_scores(std::move(scores));
    NamedValues& values = metrics.values;
    values.merge(speed);
    values.merge(slowest);
    values.try_emplace("grad_norm", not_a_number());
    if (values["bytes_sent"] > 0 && dense_bytes > 0)
      values["compression"] = dense_bytes * values["steps"] / values["bytes_sent"];
    if (metrics.samples == 0) values["loss"] = metrics.loss = not_a_number();
    return with_own(std::move(metrics), std::move(own));
  }

  GRADWIRE_COLD void visit_records(StateVisitor visit, const AnyBackend& world) {
    const std::string own = record(world.rank());
    std::string records = own;
    visit(records_state("trainer/metrics", records));
    if (records != own) take_records(Packet(std::move(records)), world);
  }

  /// `results` says whether the ranks share the result of a step or each has its own.
  void visit_state(StateVisitor visit, Spread results) {
    scores_.visit_state(visit);
    visit(state_of_fields<double>("applied", applied_, results));
    visit(state_of_fields<double>("times", times_, Spread::averaged));
    visit(state_of_fields<double>("costs", costs_, Spread::averaged));
    visit(state_of_fields<double>("costs_before", before_, Spread::averaged));
  }

 private:
  /// Finds the rank that took longest to load and compute, and so kept the others waiting.
  static NamedValues slowest_rank(std::span<Packet> packets) {
    std::vector<double> busy;
    for (Packet& packet : packets) busy.push_back(packet.take<double>());
    const auto slowest = std::ranges::max_element(busy);
    return {{"slowest_rank", static_cast<double>(slowest - busy.begin())},
            {"slowest_rank_seconds", *slowest}};
  }

  /// Packs the statistics whose length varies: this rank's drifts, last step and the model's own metrics.
  [[nodiscard]] std::string record(int rank) const {
    Packet body, record;
    drifts_.pack(body);
    body.put(last_ ? std::array{1.0, last_->lr, last_->loss_scale} : std::array<double, 3>{});
    body.bytes() += own_metrics_.packed().bytes();
    record.put(rank);
    record.put_all(body.bytes());
    return std::move(record.bytes());
  }

  /// If fewer ranks load than have saved, each rank merges several records.
  GRADWIRE_COLD void take_records(Packet records, const AnyBackend& world) {
    drifts_ = {};
    own_metrics_ = {};
    last_.reset();
    while (!records.exhausted()) {
      const int rank = records.take<int>();
      Packet body(records.take_all());
      if (rank % world.size() != world.rank()) continue;
      drifts_.unpack(body);
      if (const auto last = body.take<std::array<double, 3>>(); last[0] != 0) last_ = {last[1], last[2]};
      own_metrics_.unpack(body);
    }
  }

  struct LastStep {
    double lr, loss_scale;
  };

  struct Applied {
    double steps = 0, norms = 0;
  };

  ScoreSums scores_;
  Applied applied_;
  Times times_;
  Totals costs_, before_;
  Tally own_metrics_;
  DriftStats drifts_;
  Pace pace_;
  std::optional<LastStep> last_;
};

}  // namespace gradwire::detail
