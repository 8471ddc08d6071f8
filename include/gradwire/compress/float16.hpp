#pragma once

#include <cstdint>
#include <string>

#include "gradwire/compress/block_codec.hpp"

namespace gradwire {
namespace detail {

/// Limits |x| to the float with the bits `largest`, so that rounding cannot carry it up to infinity.
template <Value V>
GRADWIRE_INLINE V saturate(const V& x, std::uint32_t largest) {
  return max(min(x, from_bits(largest)), -from_bits(largest));
}

struct Fp16Format {
  static constexpr unsigned bits = 16;
  static std::string describe() { return "fp16"; }

  /// The power of two that brings the largest magnitude into [2^14, 2^15), or else the least normal float.
  GRADWIRE_INLINE static float scale(float largest) {
    return from_bits((max(to_bits(largest) >> 23U, 15U) - 14U) << 23U);
  }

  template <Value V>
  GRADWIRE_INLINE static Bits<V> code(const V& x, float scale, const Bits<V>& /*random*/) {
    const float inverse = from_bits((254U << 23U) - to_bits(scale));
    return half_code(saturate(x, 0x7f7f'e000U) * inverse);
  }

  template <Value U>
  GRADWIRE_INLINE static auto value(const U& code, float scale) {
    return half_value(code) * scale;
  }
};

struct Bf16Format {
  static constexpr unsigned bits = 16;
  static std::string describe() { return "bf16"; }

  template <Value V>
  GRADWIRE_INLINE static Bits<V> code(const V& x, float /*scale*/, const Bits<V>& /*random*/) {
    return bfloat_code(saturate(x, 0x7f7f'0000U));
  }

  template <Value U>
  GRADWIRE_INLINE static auto value(const U& code, float /*scale*/) {
    return bfloat_value(code);
  }
};

}  // namespace detail

/// Half precision, with a power-of-two scale per block, so that it covers the whole range of float.
struct Fp16 : BlockCodec<detail::Fp16Format> {};

/// bfloat16: the range of float, with 8 significant bits.
struct Bf16 : BlockCodec<detail::Bf16Format> {};

}  // namespace gradwire
