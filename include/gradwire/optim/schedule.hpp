#pragma once

#include <cmath>
#include <cstdint>
#include <functional>
#include <numbers>

namespace gradwire {

/// The factor on the base learning rate at `step`, counted from 0, of a run of `steps`.
using Schedule = std::function<double(std::int64_t step, std::int64_t steps)>;

struct Constant {
  double operator()(std::int64_t /*step*/, std::int64_t /*steps*/) const { return 1; }
};

/// Half a cosine from 1 down toward `floor` (Loshchilov and Hutter, 2017), as torch's CosineAnnealingLR.
struct Cosine {
  double floor = 0;

  double operator()(std::int64_t step, std::int64_t steps) const {
    if (step >= steps) return floor;
    const double angle = std::numbers::pi * static_cast<double>(step) / static_cast<double>(steps);
    return floor + (1 - floor) * (1 + std::cos(angle)) / 2;
  }
};

}  // namespace gradwire
