#pragma once

// Checks of one setting.

#include <array>
#include <cstdint>
#include <string_view>

#include "gradwire/core/error.hpp"
#include "gradwire/core/math.hpp"

namespace gradwire::detail {

inline void require_at_least(std::string_view setting, std::int64_t count, std::int64_t least) {
  if (count < least) throw InvalidArgument(text(setting, " is ", count, ". It must be ", least, " or more."));
}

inline void require_not_negative(std::string_view setting, double value) {
  if (!is_finite(value) || value < 0) {
    throw InvalidArgument(
        text(setting, " is ", static_cast<float>(value), ". It must be finite, and 0 or more."));
  }
}

inline void require_positive(std::string_view setting, double value) {
  if (!is_finite(value) || value <= 0)
    throw InvalidArgument(
        text(setting, " is ", static_cast<float>(value), ". It must be finite and above 0."));
}

constexpr bool is_fraction(float value) { return value >= 0 && value < 1; }

inline void require_fraction(std::string_view setting, float value) {
  if (!is_finite(value) || !is_fraction(value)) {
    throw InvalidArgument(text(setting, " is ", value, ". It must be in [0, 1)."));
  }
}

inline void require_betas(std::string_view optimizer, const std::array<float, 2>& betas) {
  for (std::size_t i = 0; i < betas.size(); ++i) {
    if (!is_finite(betas[i]) || !is_fraction(betas[i]))
      require_fraction(text(optimizer, "'s betas[", i, "]"), betas[i]);
  }
}

}  // namespace gradwire::detail
