#pragma once

#include <algorithm>
// What selection by magnitude has in common on all devices.

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <span>

#include "gradwire/core/random.hpp"
#include "gradwire/core/range.hpp"
#include "gradwire/device/loop_checks.hpp"

namespace gradwire::detail {

/// A float's bits without the sign, which order as magnitudes do.
GRADWIRE_INLINE std::uint32_t key_of(float x) { return to_bits(x) & magnitude_bits; }

/// The key from which values are at `least` so large. Zeros never travel.
inline std::uint32_t least_key(float least) { return std::max(key_of(least), 1U); }

/// The key of the k-th largest magnitude, and how many of the k largest have just that key.
struct Cutoff {
  std::uint32_t key;
  std::uint32_t ties;
};

/// A selection of the `k` largest in each tile. A last tile that is shorter gets what is left of `room`.
struct TileSelection {
  const float* values;
  std::size_t count, tile_length, k;
  std::uint32_t* indices;
  float* kept;
  std::size_t room;

  static TileSelection checked(std::span<const float> values, std::size_t tile_length, std::size_t k,
                               std::span<std::uint32_t> indices, std::span<float> kept) {
    const std::size_t room = common_length(indices.size(), kept.size());
    const bool fits = k > 0 && k <= tile_length && room >= values.size() / tile_length * k &&
                      room - values.size() / tile_length * k <= values.size() % tile_length;
    if (fits) return {values.data(), values.size(), tile_length, k, indices.data(), kept.data(), room};
    throw InvalidArgument(text("cannot select ", room, " of ", values.size(), " values, as ", k,
                               " from each tile of ", tile_length, "."));
  }

  [[nodiscard]] GRADWIRE_INLINE std::size_t tiles() const { return ceil_div(count, tile_length); }
  [[nodiscard]] GRADWIRE_INLINE std::size_t length_of(std::size_t tile) const {
    return tile < count / tile_length ? tile_length : count % tile_length;
  }
  [[nodiscard]] GRADWIRE_INLINE std::uint32_t kept_in(std::size_t tile) const {
    return static_cast<std::uint32_t>(tile < count / tile_length ? k : room - tile * k);
  }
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
