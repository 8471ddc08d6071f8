#pragma once

#include <cstdint>

#include "gradwire/sync/options.hpp"

namespace gradwire {

/// Means over the samples of all ranks, each sample counted once. With no samples they are 0.
struct Metrics {
  std::int64_t samples = 0;
  double loss = 0;
  double accuracy = 0;
};

struct StepReport {
  std::int64_t epoch = 0;  ///< From 1.
  std::int64_t step = 0;   ///< From 1, over all epochs.
  std::int64_t steps = 0;  ///< Of the whole run.
  double lr = 0;
  double loss = 0;  ///< Of this rank's batch, or 0 if it had none.
  StepResult result;
};

struct EpochReport {
  std::int64_t epoch = 0;  ///< From 1.
  double train_loss = 0;   ///< Over all ranks, in the steps that were applied.
  std::int64_t skipped_steps = 0;
  double train_seconds = 0;  ///< On this rank, without validation.
  Metrics validation;
};

}  // namespace gradwire
