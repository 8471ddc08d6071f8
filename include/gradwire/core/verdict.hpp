#pragma once

#include "gradwire/core/math.hpp"

namespace gradwire::detail {

/// How a step turned out. It is taken in the device's memory, so that an update can be queued behind it
/// before the host knows it.
struct Verdict {
  double norm = 0;  ///< Of the mean gradient, or NaN.
  double clip = 1;  ///< The factor that limits that norm.
  bool applied = true;
  bool drifted = false;  ///< Ranks hold different weights, so the step is not applied.
  /// See `InflowLimit`: the size of this step's gradients, and the share of them that feedback may keep.
  double inflow = 0, admitted = 1;
};

/// As torch's clip_grad_norm_. A limit of 0 is none.
GRADWIRE_INLINE double clip_factor(double norm, double limit) {
  return limit > 0 ? min(1.0, limit / (norm + 1e-6)) : 1.0;
}

}  // namespace gradwire::detail
