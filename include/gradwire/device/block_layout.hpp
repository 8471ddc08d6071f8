#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>

#include "gradwire/core/math.hpp"
#include "gradwire/core/range.hpp"

namespace gradwire::detail {

/// How a fixed-width codec maps a value to a code of `bits` bits, given its block's scale and a random
/// word, and back. `scale` maps a block's largest magnitude to the scale; an unscaled format has none. In
/// its place a format may have `fit(block)`, where `block` has `largest`, `count`, and `sum(term)` over the
/// integers `term(x)`. That must be 0 for a zero, since a short block is padded.
template <class F>
concept BlockFormat = 16 % F::bits == 0 && requires(float x, std::uint32_t word) {
  { F::code(x, x, word) } -> std::same_as<std::uint32_t>;
  { F::value(word, x) } -> std::same_as<float>;
};

inline constexpr std::size_t block_length = 256;

/// The bits of a power of two near `x` whose reciprocal is a normal float too.
GRADWIRE_INLINE std::uint32_t power_near(float x) { return min(max(to_bits(x) >> 23U, 1U), 253U) << 23U; }
GRADWIRE_INLINE float inverse_power_near(float x) { return from_bits((254U << 23U) - power_near(x)); }

/// Magnitudes as integers, whose sum has the same bits in any order, and so on any device. Those of a block
/// add up to less than 2^31.
class FixedPoint {
 public:
  GRADWIRE_INLINE explicit FixedPoint(float largest) : largest_(largest) {}

  template <Value V>
  GRADWIRE_INLINE Bits<V> operator()(const V& x) const {
    return to_uint(abs(x * inverse_power_near(largest_)) * one);
  }

  /// What a mean of such integers stands for.
  [[nodiscard]] GRADWIRE_INLINE float value(float mean) const {
    // The limit on its bits keeps -ffast-math from multiplying first, which could overflow.
    const std::uint32_t fraction = min(to_bits(mean / one), to_bits(4.0f));
    return min(from_bits(fraction) * from_bits(power_near(largest_)), largest_);
  }

 private:
  static constexpr float one = 0x1p21f;

  float largest_;
};

/// The wire format of a `BlockFormat`, on every device: all codes, then one float scale per block.
///
/// Codes come in groups of eight 32-bit words. Value i of a group sits in word i % 8, at bit (i / 8) * bits,
/// so that packing is shifts and ors between whole registers, of any width, with no shuffle.
template <BlockFormat F>
struct BlockLayout {
  static constexpr bool fitted = requires(int any_block) { F::fit(any_block); };
  static constexpr bool scaled = fitted || requires { F::scale(1.0f); };
  static constexpr std::size_t group_words = 8;
  static constexpr std::size_t codes_per_word = 32 / F::bits;
  static constexpr std::size_t group_length = group_words * codes_per_word;
  static constexpr std::size_t block_words = block_length / codes_per_word;

  GRADWIRE_INLINE static constexpr std::size_t code_words(std::size_t count) {
    return ceil_div(count, group_length) * group_words;
  }
  static constexpr std::size_t scale_words(std::size_t count) {
    return scaled ? ceil_div(count, block_length) : 0;
  }
  static constexpr std::size_t bytes(std::size_t count) {
    return 4 * (code_words(count) + scale_words(count));
  }
};

}  // namespace gradwire::detail
