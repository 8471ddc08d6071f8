#pragma once

#include <span>
#include <vector>

#include "../common/job.hpp"
#include "loader.hpp"

namespace train {

/// One rank's model, strategy and trainer, on whichever device.
class Worker {
 public:
  virtual ~Worker() = default;

  virtual Training& training() = 0;
  virtual std::vector<gradwire::EpochReport> fit(const Loader& train, const Loader* validation) = 0;
  virtual gradwire::Metrics evaluate(const Loader& data) = 0;
  /// A row for each image, until the next call.
  virtual std::span<const float> scores(const Inputs& inputs) = 0;
};

}  // namespace train
