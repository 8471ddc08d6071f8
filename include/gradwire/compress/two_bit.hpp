#pragma once

#include <cstdint>
#include <string>

#include "gradwire/compress/block_codec.hpp"

namespace gradwire {
namespace detail {

/// Of the magnitudes above `cut`: each in `FixedPoint`, or with `Counts` just 1.
template <bool Counts>
struct Above {
  FixedPoint fixed;
  std::uint32_t cut;

  template <Value V>
  GRADWIRE_INLINE Bits<V> operator()(const V& x) const {
    const Bits<V> magnitude = fixed(x);
    return select(magnitude > cut, Counts ? Bits<V>(1) : magnitude, Bits<V>(0));
  }
};

/// A code is a sign above a bit that picks one of two magnitudes. A block's scale holds both, as bfloat16:
/// the larger in its upper half.
struct TwoBitFormat {
  static constexpr unsigned bits = 2;
  static std::string describe() { return "two-bit"; }

  /// Two rounds of Lloyd's algorithm from the mean magnitude. On normal values, more would lower the squared
  /// error by under 2%.
  template <class Block>
  GRADWIRE_INLINE static float fit(const Block& block) {
    const FixedPoint fixed(block.largest);
    const std::uint32_t total = block.sum(fixed);
    std::uint32_t low = total / block.count, high = low;
    for (int round = 0; round < 2; ++round) {
      const std::uint32_t cut = (low + high) / 2;
      const std::uint32_t count = block.sum(Above<true>{fixed, cut}),
                          sum = block.sum(Above<false>{fixed, cut});
      low = (total - sum) / (block.count - count);
      high = count == 0 ? low : sum / count;
    }
    return from_bits((to_bits(fixed.value(to_float(high))) & upper_half) |
                     (to_bits(fixed.value(to_float(low))) >> 16U));
  }

  template <Value V>
  GRADWIRE_INLINE static Bits<V> code(const V& x, float scale, const Bits<V>& /*random*/) {
    const std::uint32_t middle = to_bits(from_bits(high_of(scale)) / 2 + from_bits(low_of(scale)) / 2);
    return select(to_bits(abs(x)) > middle, Bits<V>(1), Bits<V>(0)) |
           select(to_bits(x) > sign_bit, Bits<V>(2), Bits<V>(0));
  }

  template <Value U>
  GRADWIRE_INLINE static auto value(const U& code, float scale) {
    return from_bits(select((code & 1U) == 1U, U(high_of(scale)), U(low_of(scale))) | ((code >> 1U) << 31U));
  }

 private:
  static constexpr std::uint32_t upper_half = 0xffff'0000;

  GRADWIRE_INLINE static std::uint32_t high_of(float scale) { return to_bits(scale) & upper_half; }
  GRADWIRE_INLINE static std::uint32_t low_of(float scale) { return to_bits(scale) << 16U; }
};

}  // namespace detail

/// Two bits per value, with a table that is fitted to each block (Lloyd, 1982): a sign, and the nearer of two
/// magnitudes. It leaves about an eighth of the energy of normal values, which feedback sends later.
struct TwoBit : BlockCodec<detail::TwoBitFormat> {
  static constexpr bool feedback = true;
};

}  // namespace gradwire
