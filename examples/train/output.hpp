#pragma once

// What gradwire-train prints and writes, beyond the library's logs. Only rank 0 calls it.

#include <cstdint>
#include <gradwire/core/tensor_table.hpp>
#include <gradwire/train/course.hpp>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "loss.hpp"
#include "settings.hpp"

namespace train {

struct Summary {
  int ranks = 0;
  gradwire::Position position;
  gradwire::Totals totals;  ///< With the mean of the ranks' bytes.
  std::optional<gradwire::Metrics> test;
  std::vector<std::uint64_t> weights_hash;
};

struct Prediction {
  std::string file;
  std::size_t index;
  std::vector<Guess> guesses;
};

/// Makes the folder now, so that a bad one is found before the work and not after.
void prepare_output(const Settings& settings);

void print_start(const Settings& settings, int ranks, std::size_t images,
                 std::span<const gradwire::Tensor> tensors);

// Each of these replaces a file in one step. The modes that do not train leave the files of a training alone.

void write_settings(const Settings& settings);

/// Gives its settings and its summary names such as summary.json.before-1.
void set_aside_last_run(const Settings& settings);
void write_summary(const Settings& settings, const Summary& summary);
void write_values(const Settings& settings, const gradwire::NamedValues& values);
void write_predictions(const Settings& settings, std::span<const Prediction> predictions);

}  // namespace train
