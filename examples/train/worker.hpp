#pragma once

#include <cstdint>
#include <gradwire/train/callback.hpp>
#include <span>
#include <vector>

#include "loader.hpp"

namespace train {

/// One rank's model, strategy and trainer, on whichever device.
class Worker {
 public:
  virtual ~Worker() = default;

  virtual gradwire::Run& run() = 0;
  virtual void add(gradwire::Callback& callback) = 0;
  virtual std::vector<gradwire::EpochReport> fit(const Loader& train, const Loader* validation) = 0;
  virtual gradwire::Metrics evaluate(const Loader& data) = 0;
  /// A row for each image, until the next call.
  virtual std::span<const float> scores(const Inputs& inputs) = 0;

  virtual void broadcast_weights() = 0;
  /// A checkpoint brings its own rate, momentum and decay, but here the flags decide.
  virtual void reset_optimizer() = 0;
  [[nodiscard]] virtual std::uint64_t bytes_sent() const = 0;
  [[nodiscard]] virtual std::uint64_t weights_hash() const = 0;
};

}  // namespace train
