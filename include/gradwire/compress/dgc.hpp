#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "gradwire/compress/chain.hpp"
#include "gradwire/core/checks.hpp"
#include "gradwire/core/integer.hpp"

namespace gradwire {

/// Deep Gradient Compression (Lin et al., 2018). Each rank applies momentum before it selects the k =
/// ceil(ratio n) largest, and clears the velocity of what it sends. The mean thus has momentum already, and
/// must not get it again: `DataParallel` tells its optimizer so, and refuses one that does not listen.
struct Dgc {
  double ratio = 0.001;
  /// Unset, it is 0.9. A `GradientSync` cannot see the trainer's optimizer, and needs it stated.
  std::optional<float> momentum{};
  bool nesterov = false;
  /// Over so many first steps, the share that is sent falls to `ratio` in five equal stages.
  Count warm_up_steps = 0;

  static constexpr bool exact = true;
  static constexpr bool largest = true;

  void validate() const {
    detail::require_ratio("Dgc", ratio);
    detail::require_fraction("Dgc's momentum", momentum_correction().value());
    detail::require_at_least("Dgc's warm_up_steps", warm_up_steps, 0);
  }

  GRADWIRE_COLD [[nodiscard]] std::string describe() const {
    std::string description = detail::text("dgc:", ratio);
    if (momentum) description += detail::text(":", *momentum);
    if (nesterov) description += " after Nesterov";
    if (warm_up_steps > 0)
      description += detail::text(" warming up for ", std::int64_t{warm_up_steps}, " steps");
    return description;
  }

  [[nodiscard]] MomentumCorrection momentum_correction() const { return {momentum, nesterov}; }

  [[nodiscard]] Dgc at_step(std::int64_t step) const {
    constexpr std::int64_t stages = 5;
    if (step >= warm_up_steps) return *this;
    const std::int64_t stage = step * stages / warm_up_steps;
    return {std::pow(ratio, static_cast<double>(stage + 1) / (stages + 1)), momentum, nesterov, 0};
  }

  [[nodiscard]] std::size_t max_kept(std::size_t count) const {
    detail::require_ratio("Dgc", ratio);
    // In double, 0.07 times 100 is a little more than 7.
    const double k = std::ceil(ratio * static_cast<double>(count) * (1 - 0x1p-48));
    return std::min(count, static_cast<std::size_t>(k));
  }

  template <Device D>
  std::size_t select(D& device, std::span<const float> values, std::span<std::uint32_t> indices,
                     std::span<float> kept) const {
    return detail::select_largest(device, max_kept(values.size()), values, indices, kept);
  }

  GRADWIRE_SELECTOR_AS_CODEC(Dgc)
};

}  // namespace gradwire
