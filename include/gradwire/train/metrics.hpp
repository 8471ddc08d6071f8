#pragma once

#include <array>
#include <cstdint>

#include "gradwire/comm/backend.hpp"
#include "gradwire/core/integer.hpp"
#include "gradwire/train/reports.hpp"

namespace gradwire {

/// A model's result on one batch.
struct Score {
  double loss = 0;    ///< The mean over the batch.
  Count correct = 0;  ///< The number of samples that it got right.
};

namespace detail {

/// Sums, not means, so that short batches and idle ranks weigh what they should.
class Tally {
 public:
  void add(std::size_t samples, const Score& score) {
    sums_[0] += static_cast<double>(samples);
    sums_[1] += static_cast<double>(samples) * score.loss;
    sums_[2] += static_cast<double>(score.correct);
  }

  /// All ranks call this together.
  [[nodiscard]] Metrics over_all_ranks(AnyBackend& world) const {
    std::array<double, 3> sums = sums_;
    world.all_reduce(sums);
    const auto [samples, loss, correct] = sums;
    if (samples == 0) return {};
    return {static_cast<std::int64_t>(samples), loss / samples, correct / samples};
  }

 private:
  std::array<double, 3> sums_{};  // Samples, loss and correct samples. Doubles count exactly up to 2^53.
};

}  // namespace detail
}  // namespace gradwire
