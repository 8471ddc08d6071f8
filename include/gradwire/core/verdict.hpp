#pragma once

namespace gradwire::detail {

/// How a step turned out. It is taken in the device's memory, so that an update can be queued behind it
/// before the host knows it.
struct Verdict {
  double norm = 0;  ///< Of the mean gradient, or NaN.
  double clip = 1;  ///< The factor that limits that norm.
  bool applied = true;
};

}  // namespace gradwire::detail
