#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

#include "gradwire/compress/chain.hpp"
#include "gradwire/core/checks.hpp"

namespace gradwire {

/// Keeps exactly k = max(1, round(ratio n)) values by magnitude, ties to the lower index (Aji and Heafield,
/// 2017). Feedback sends the rest later (Stich et al., 2018).
struct TopK {
  double ratio = 0.01;

  static constexpr bool feedback = true;
  static constexpr bool exact = true;
  static constexpr bool largest = true;

  void validate() const { detail::require_ratio("TopK", ratio); }
  [[nodiscard]] std::string describe() const { return detail::text("topk:", ratio); }

  [[nodiscard]] std::size_t max_kept(std::size_t count) const {
    validate();
    const auto rounded = static_cast<std::size_t>(std::llround(ratio * static_cast<double>(count)));
    return std::min(count, std::max<std::size_t>(1, rounded));
  }

  template <Device D>
  std::size_t select(D& device, std::span<const float> values, std::span<std::uint32_t> indices,
                     std::span<float> kept) const {
    return detail::select_largest(device, max_kept(values.size()), values, indices, kept);
  }

  GRADWIRE_SELECTOR_AS_CODEC(TopK)
};

/// Keeps the values whose magnitude is at least `tau` (after Strom, 2015). Zeros never travel.
struct Threshold {
  float tau = 0.01f;

  static constexpr bool feedback = true;

  void validate() const { detail::require_not_negative("the Threshold tau", tau); }
  [[nodiscard]] std::string describe() const { return detail::text("threshold:", tau); }

  static constexpr std::size_t max_kept(std::size_t count) { return count; }
  [[nodiscard]] float least_kept() const { return tau; }

  template <Device D>
  std::size_t select(D& device, std::span<const float> values, std::span<std::uint32_t> indices,
                     std::span<float> kept) const {
    validate();
    return device.select_at_least(values, tau, indices, kept);
  }

  GRADWIRE_SELECTOR_AS_CODEC(Threshold)
};

}  // namespace gradwire
