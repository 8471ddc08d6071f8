#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>

#include "gradwire/core/error.hpp"
#include "gradwire/step/options.hpp"

namespace gradwire {

using NamedValues = std::map<std::string, double, std::less<>>;

namespace detail {

GRADWIRE_COLD inline double value_named(const NamedValues& values, std::string_view name) {
  if (const auto found = values.find(name); found != values.end()) return found->second;
  std::string known;
  for (const auto& value : values) known += text(known.empty() ? "" : ", ", in_quotes(value.first));
  throw InvalidArgument(text("there is no metric ", in_quotes(name), ". There are: ", known, "."));
}

}  // namespace detail

/// Metrics over all ranks, which are the same on each. Without samples, the first three fields are 0.
struct Metrics {
  std::int64_t samples = 0;
  double loss = 0;
  double accuracy = 0;
  NamedValues values{};  ///< All metrics by name, with the three above.

  double operator[](std::string_view name) const { return detail::value_named(values, name); }
};

/// Where a rank's time went, in seconds.
struct Times {
  double loading = 0;    ///< The time spent waiting for batches.
  double computing = 0;  ///< The time spent in the model.
  /// The time in the strategy's step, with the update and the wait for slower ranks.
  double exchanging = 0;

  [[nodiscard]] double all() const { return loading + computing + exchanging; }
  Times& operator+=(const Times& more) {
    return *this = {loading + more.loading, computing + more.computing, exchanging + more.exchanging};
  }
};

/// One rank's totals since the first step of a run, through every resume.
struct Totals {
  double seconds = 0;  ///< The time of training, without validation.
  double bytes_sent = 0;
  double skipped_steps = 0;
};

/// This rank's view of a step. Where servers assign the batches, the report sums up the batches that this
/// rank has had since the step before, and has the rate and the result of the latest.
struct StepReport {
  std::int64_t epoch = 0;   ///< Counts from 1.
  std::int64_t step = 0;    ///< Counts from 1, over all epochs.
  std::int64_t steps = -1;  ///< The steps of the whole run, or -1 if that is not known.
  double lr = 0;
  double loss_scale = 1;
  std::int64_t samples = 0;
  double loss = 0;  ///< The mean loss over `count` items, or 0 without any.
  StepResult result{};
  std::chrono::steady_clock::time_point start{};
  Times seconds{};
  std::int64_t count = 0;  ///< The items that those samples hold; see `Score::count`.
};

/// The results of an epoch, which are the same on every rank.
struct EpochReport {
  std::int64_t epoch = 0;  ///< Counts from 1.
  std::int64_t step = 0;   ///< The epoch's last step.
  Metrics train;           ///< The loss and the model's own metrics leave out steps that were not applied.
  Metrics validation;
  /// Is false if the limit on steps cut the epoch short. A longer run would go on with it.
  bool whole = true;

  /// Returns all metrics under names such as "train/loss" and "validation/accuracy".
  GRADWIRE_COLD [[nodiscard]] NamedValues values() const {
    NamedValues all;
    for (const auto& [name, value] : train.values) all["train/" + name] = value;
    for (const auto& [name, value] : validation.values) all["validation/" + name] = value;
    return all;
  }

  double operator[](std::string_view name) const { return detail::value_named(values(), name); }
};

}  // namespace gradwire
