#pragma once

#include <algorithm>
#include <cstddef>

#include "gradwire/compress/codec.hpp"
#include "gradwire/step/options.hpp"

namespace gradwire::detail {

/// Finds `Step::lag` of compressed tensors. At each step a residual keeps the same share of itself, so waits
/// are geometric.
class FeedbackLag {
 public:
  FeedbackLag(const CodecTraits& codec, const SyncOptions& options)
      : decay_(options.correct_lag && options.feedback.value_or(codec.feedback) ? options.residual_decay : 0),
        fixed_share_(codec.exact || !codec.selects ? codec.kept_share : 0) {}

  /// Where the ranks' messages have carried `kept` of their `count` values. That counts only for a codec that
  /// does not know its share beforehand.
  [[nodiscard]] float operator()(std::size_t kept, std::size_t count) const {
    const auto at_least_1 = [](std::size_t number) { return std::max(static_cast<double>(number), 1.0); };
    const double share = fixed_share_ > 0 ? fixed_share_ : at_least_1(kept) / at_least_1(count);
    const double stays = double{decay_} * std::max(1 - share, 0.0);
    return static_cast<float>(stays / (1 - stays));
  }

 private:
  float decay_;
  double fixed_share_;
};

}  // namespace gradwire::detail
