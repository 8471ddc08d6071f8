#pragma once

#include <cstdint>
#include <string>

#include "gradwire/compress/block_codec.hpp"

namespace gradwire {
namespace detail {

/// A code is a sign bit above a level from 0 to `top`, which stands for level / top of the block's scale.
template <unsigned Width>
struct QuantizeFormat {
  static constexpr unsigned bits = Width;
  static constexpr std::uint32_t top = (1U << (bits - 1)) - 1;
  static std::string describe() { return text("quantize:", bits); }

  GRADWIRE_INLINE static float scale(float largest) { return largest; }

  /// The random fraction is added in 16.16 fixed point. In float, a compiler could fuse that addition with
  /// the product, and devices would then write different messages.
  template <Value V>
  GRADWIRE_INLINE static Bits<V> code(const V& x, float scale, const Bits<V>& random) {
    constexpr std::uint32_t fixed_top = top << 16U;
    // Slightly too large, so that the largest magnitude gets the top level however the division rounds.
    constexpr float gain = static_cast<float>(fixed_top) * (1 + 0x1p-21f);
    // This power of two brings the scale near 1, where its reciprocal neither overflows nor is flushed.
    const float unit = inverse_power_near(scale);
    const float ratio = gain / from_bits(max(to_bits(scale * unit), to_bits(0x1p-24f)));
    const Bits<V> fixed = min(to_uint(abs(x * unit) * ratio), fixed_top);
    return ((fixed + (random >> 16U)) >> 16U) | ((to_bits(x) >> 31U) << (bits - 1));
  }

  template <Value U>
  GRADWIRE_INLINE static auto value(const U& code, float scale) {
    const auto fraction = to_float(code & top) * (1.0f / top);
    return from_bits(to_bits(fraction) | ((code >> (bits - 1)) << 31U)) * scale;
  }
};

}  // namespace detail

/// Unbiased stochastic rounding to `Bits` bits (QSGD: Alistarh et al., 2017), with each block scaled by its
/// largest magnitude. Zeros and that magnitude come back exactly.
template <unsigned Bits>
  requires(Bits == 2 || Bits == 4 || Bits == 8)
struct Quantize : BlockCodec<detail::QuantizeFormat<Bits>> {};

}  // namespace gradwire
