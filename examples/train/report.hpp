#pragma once

// All that gradwire-train prints and writes. Only rank 0 calls it.

#include <chrono>
#include <cstdint>
#include <gradwire/train/reports.hpp>
#include <string>
#include <vector>

#include "settings.hpp"

namespace train {

/// One line per epoch. In between, a terminal shows the running step, and a log gets a line every 10 seconds.
class Progress {
 public:
  explicit Progress(int epochs);
  void step(const gradwire::StepReport& report);
  void epoch(const gradwire::EpochReport& report);

 private:
  using Clock = std::chrono::steady_clock;

  int epochs_;
  bool terminal_;
  Clock::time_point shown_ = Clock::now();
};

struct Summary {
  int ranks = 0;
  std::string codec;
  gradwire::Metrics test;
  double train_seconds = 0;
  double bytes_sent = 0;  ///< The mean per rank.
  std::int64_t skipped_steps = 0;
  std::vector<std::uint64_t> weights_hash;
};

/// Makes the folder now, so that a bad one is found before the training and not after.
void prepare_output(const Settings& settings);

/// Prints the result, and replaces summary.json in one step.
void write_summary(const Settings& settings, const Summary& summary);

}  // namespace train
