#pragma once

// Checks of one setting.

#include <string_view>

#include "gradwire/core/error.hpp"
#include "gradwire/core/math.hpp"

namespace gradwire::detail {

inline void require_not_negative(std::string_view setting, double value) {
  if (!is_finite(value) || value < 0) {
    throw InvalidArgument(
        text(setting, " is ", static_cast<float>(value), ". It must be finite, and 0 or more."));
  }
}

inline void require_fraction(std::string_view setting, float value) {
  if (!is_finite(value) || value < 0 || value >= 1) {
    throw InvalidArgument(text(setting, " is ", value, ". It must be in [0, 1)."));
  }
}

}  // namespace gradwire::detail
