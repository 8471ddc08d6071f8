#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

#include "gradwire/compress/chain.hpp"

namespace gradwire {

/// Keeps exactly k = max(1, round(ratio n)) values by magnitude, ties to the lower index (Aji and Heafield,
/// 2017). Feedback sends the rest later (Stich et al., 2018).
struct TopK {
  double ratio = 0.01;

  static constexpr bool feedback = true;
  static constexpr bool exact = true;

  void validate() const {
    if (!detail::is_finite(ratio) || ratio <= 0 || ratio > 1) {
      throw InvalidArgument(detail::text("the TopK ratio is ", ratio, ". It must be in (0, 1]."));
    }
  }
  [[nodiscard]] std::string describe() const { return detail::text("topk:", ratio); }

  [[nodiscard]] std::size_t max_kept(std::size_t count) const {
    validate();
    const auto rounded = static_cast<std::size_t>(std::llround(ratio * static_cast<double>(count)));
    return std::min(count, std::max<std::size_t>(1, rounded));
  }

  template <Device D>
  std::size_t select(D& device, std::span<const float> values, std::span<std::uint32_t> indices,
                     std::span<float> kept) const {
    const std::size_t k = max_kept(values.size());
    device.select_largest(values, indices.first(k), kept.first(k));
    return k;
  }

  // Alone, it sends the kept values as floats. A base class for these would break `TopK{0.01}`.
  [[nodiscard]] std::size_t max_bytes(std::size_t count) const { return (*this | Dense{}).max_bytes(count); }

  template <Device D>
  std::size_t encode(D& device, std::span<const float> values, std::span<std::byte> message,
                     std::uint64_t seed) const {
    return (*this | Dense{}).encode(device, values, message, seed);
  }

  template <Device D>
  void decode_add(D& device, std::span<const std::byte> message, float factor, std::span<float> sums) const {
    (*this | Dense{}).decode_add(device, message, factor, sums);
  }
};

/// Keeps the values whose magnitude is at least `tau` (after Strom, 2015). Zeros never travel.
struct Threshold {
  float tau = 0.01f;

  static constexpr bool feedback = true;

  void validate() const {
    if (!detail::is_finite(tau) || tau < 0) {
      throw InvalidArgument(
          detail::text("the Threshold tau is ", tau, ". It must be finite, and 0 or more."));
    }
  }
  [[nodiscard]] std::string describe() const { return detail::text("threshold:", tau); }

  static constexpr std::size_t max_kept(std::size_t count) { return count; }

  template <Device D>
  std::size_t select(D& device, std::span<const float> values, std::span<std::uint32_t> indices,
                     std::span<float> kept) const {
    validate();
    return device.select_at_least(values, tau, indices, kept);
  }

  // Alone, it sends the kept values as floats.
  [[nodiscard]] std::size_t max_bytes(std::size_t count) const { return (*this | Dense{}).max_bytes(count); }

  template <Device D>
  std::size_t encode(D& device, std::span<const float> values, std::span<std::byte> message,
                     std::uint64_t seed) const {
    return (*this | Dense{}).encode(device, values, message, seed);
  }

  template <Device D>
  void decode_add(D& device, std::span<const std::byte> message, float factor, std::span<float> sums) const {
    (*this | Dense{}).decode_add(device, message, factor, sums);
  }
};

}  // namespace gradwire
