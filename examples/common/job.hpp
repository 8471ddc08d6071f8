#pragma once

#include <cstdint>
#include <functional>
#include <gradwire/train/callback.hpp>
#include <span>
#include <string>
#include <vector>

#include "output.hpp"
#include "settings.hpp"

namespace gradwire {
struct LoadOptions;
}

namespace train {

/// One rank's strategy and trainer, whatever the model and its device.
class Training {
 public:
  virtual ~Training() = default;

  virtual gradwire::Run& run() = 0;
  virtual void add(gradwire::Callback& callback) = 0;

  virtual void broadcast_weights() = 0;
  /// A checkpoint brings its own rate, momentum and decay, but here the flags decide.
  virtual void reset_optimizer() = 0;
  [[nodiscard]] virtual std::uint64_t bytes_sent() const = 0;
  [[nodiscard]] virtual std::uint64_t weights_hash() const = 0;
};

/// What the ranks of one process share. Each program adds its data, its model and its modes.
class Job {
 public:
  virtual ~Job() = default;

  [[nodiscard]] const Settings& settings() const { return settings_; }

  /// All ranks call this first, servers too. It checks that they have the same settings and data, and gives
  /// rank 0 the lock on --out, to be kept until the job ends.
  [[nodiscard]] OutputLock join(gradwire::AnyBackend& world) const;

  /// One rank's part, with the model on the CPU.
  virtual void work_on_host(gradwire::AnyBackend& world) const = 0;

 protected:
  /// It checks the settings before any data is read.
  explicit Job(Settings settings);

  /// Ranks compare all that is given here.
  void note_data(std::span<const std::uint8_t> bytes);

  // All workers call these together.

  /// Comes first, in every mode. `data` describes the data set.
  void start(Training& training, const std::string& data) const;
  /// Loads the weights that a mode without a training needs, and writes its settings.
  void prepare_to_score(Training& training) const;
  /// Resumes, trains with logs and checkpoints, and writes the summary. `fit` validates unless the mode is
  /// train. Returns false if a signal has stopped the run.
  bool train(Training& training, const std::function<std::vector<gradwire::EpochReport>()>& fit,
             const std::function<gradwire::Metrics()>& validate) const;

 private:
  /// The flags and the data, which all processes must have in common.
  [[nodiscard]] gradwire::detail::Agreement agreement() const;
  /// Adds what the program knows of the files that --weights may name.
  virtual void adapt(gradwire::LoadOptions& /*options*/) const {}
  void take_weights(Training& training) const;

  Settings settings_;
  std::size_t data_hash_ = 0;
};

/// The spec as gradwire spells it.
std::string checked_codec(const std::string& spec);

/// A server's part. It needs no model.
void serve(const Job& job, gradwire::AnyBackend& world);

}  // namespace train
