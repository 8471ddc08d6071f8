#pragma once

// What selection by magnitude has in common on all devices.

#include <cmath>
#include <cstddef>
#include <cstdint>

#include "gradwire/core/random.hpp"

namespace gradwire::detail {

/// A float's bits without the sign, which order as magnitudes do.
GRADWIRE_INLINE std::uint32_t key_of(float x) { return to_bits(x) & magnitude_bits; }

/// The key of the k-th largest magnitude, and how many of the k largest have just that key.
struct Cutoff {
  std::uint32_t key;
  std::uint32_t ties;
};

/// A sample takes one value from a random place in each of some equal stretches, so that no period in the
/// data fools it.
GRADWIRE_INLINE std::size_t sample_place(std::size_t sample, std::size_t stretch) {
  return sample * stretch + ((mix64(sample) >> 32U) * stretch >> 32U);
}

/// The rank in a sample whose key at least k of `count` values reach, very nearly always: four standard
/// deviations past the expected one.
inline std::size_t sample_rank(std::size_t k, std::size_t samples, std::size_t count) {
  const double expected = static_cast<double>(k) * static_cast<double>(samples) / static_cast<double>(count);
  return static_cast<std::size_t>(expected + 4 * std::sqrt(expected)) + 4;
}

}  // namespace gradwire::detail
