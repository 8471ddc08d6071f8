#pragma once

#include <cstdint>
#include <string>
#include <utility>

#include "gradwire/train/callback.hpp"

namespace gradwire {

enum class Goal : std::uint8_t { lower, higher };

/// Which value of an `EpochReport` to watch.
struct Watch {
  std::string metric = "validation/loss";
  Goal goal = Goal::lower;
  double min_delta = 0;  ///< A gain must be larger than this to count.
};

/// Tracks the best value so far, and how long ago it came. A NaN is never the best.
class BestSoFar {
 public:
  explicit BestSoFar(Watch watch) : watch_(std::move(watch)) {
    detail::require_not_negative("min_delta", watch_.min_delta);
  }

  /// Returns whether `value` is the new best.
  bool offer(double value) {
    const double gain = watch_.goal == Goal::lower ? record_.best - value : value - record_.best;
    const bool better = !detail::is_nan(value) && (record_.has_best == 0 || gain > watch_.min_delta);
    record_ = better ? Record{1, value, 0} : Record{record_.has_best, record_.best, record_.since + 1};
    return better;
  }

  /// A missing metric is an error, except in an epoch that applied no step or took none since it was resumed.
  /// Such an epoch lacks some training metrics, and counts as no gain.
  bool offer(const EpochReport& report) {
    const bool idle = report.train.samples == 0 || !report.train.values.contains("samples_per_second");
    const bool excused =
        idle && watch_.metric.starts_with("train/") && !report.values().contains(watch_.metric);
    return offer(excused ? detail::not_a_number() : report[watch_.metric]);
  }

  /// Takes the record of `other` if that is better.
  void merge(const BestSoFar& other) {
    if (other.record_.has_best != 0 && BestSoFar(*this).offer(other.record_.best)) record_ = other.record_;
  }

  [[nodiscard]] std::int64_t offers_since_best() const { return static_cast<std::int64_t>(record_.since); }
  void forget() { record_ = {}; }

  void visit_state(StateVisitor visit, std::string_view purpose = "best") {
    const std::string name =
        detail::text(purpose, watch_.goal == Goal::lower ? " lowest " : " highest ", watch_.metric);
    visit(detail::state_of_fields<double>(name, record_, Spread::same));
  }

 private:
  struct Record {
    double has_best = 0, best = 0, since = 0;
  };

  Watch watch_;
  Record record_;
};

/// Ends a run once `patience` epochs in a row have not been the best. All ranks see the same report, and so
/// stop together.
class EarlyStopping : public Callback {
 public:
  explicit EarlyStopping(Watch watch = {}, Count patience = 3)
      : best_(std::move(watch)), patience_(patience) {
    detail::require_at_least("EarlyStopping's patience", patience, 1);
  }

  [[nodiscard]] bool out_of_patience() const { return best_.offers_since_best() >= patience_; }

  void on_start(Run& run) override {
    if (run.position().step == 0) best_.forget();
    if (out_of_patience()) run.stop();
  }

  void on_epoch(Run& run, const EpochReport& report) override {
    if (report.whole) best_.offer(report);
    if (out_of_patience()) run.stop();
  }

  void visit_state(StateVisitor visit) override { best_.visit_state(visit, "early_stopping"); }

 private:
  BestSoFar best_;
  Count patience_;
};

}  // namespace gradwire
