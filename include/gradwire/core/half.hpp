#pragma once

#include <cstdint>

#include "gradwire/core/math.hpp"

namespace gradwire {
namespace detail {

// Conversions between float and the 16-bit formats, whose codes sit in the low half of a 32-bit lane. They
// round to nearest even, and form no subnormal float, so flush-to-zero does not change them.

inline constexpr std::uint32_t half_rebias = (127U - 15U) << 23U;

template <Value V>
GRADWIRE_INLINE Bits<V> half_code(const V& x) {
  using U = Bits<V>;
  const U size = to_bits(x) & magnitude_bits;
  const U normal = (size - half_rebias + 0xfffU + ((size >> 13U) & 1U)) >> 13U;
  // Floats near 0.5 are 2^-24 apart, as subnormal halves are, so this addition does the rounding.
  const U subnormal = to_bits(from_bits(size) + 0.5f) - to_bits(0.5f);
  const U not_finite = select(size > infinity_bits, U(0x7e00U), U(0x7c00U));
  const U finite = select(size < to_bits(0x1p-14f), subnormal, normal);
  return select(size < to_bits(0x1p16f), finite, not_finite) | ((to_bits(x) & sign_bit) >> 16U);
}

template <Value U>
GRADWIRE_INLINE auto half_value(const U& code) {
  const U size = code & 0x7fffU;
  const U normal = (size << 13U) + half_rebias;
  const U subnormal = to_bits(to_float(size) * 0x1p-24f);
  const U finite = select(size < 0x400U, subnormal, normal);
  return from_bits(select(size < 0x7c00U, finite, normal | infinity_bits) | ((code & 0x8000U) << 16U));
}

#if defined(__CUDA_ARCH__)

// A GPU has one instruction for each.

GRADWIRE_INLINE std::uint32_t half_code(float x) {
  std::uint16_t code = 0;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(code) : "f"(x));
  return code;
}

GRADWIRE_INLINE float half_value(std::uint32_t code) {
  float x = 0;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(static_cast<std::uint16_t>(code)));
  return x;
}

#endif

template <Value V>
GRADWIRE_INLINE Bits<V> bfloat_code(const V& x) {
  using U = Bits<V>;
  const U bits = to_bits(x);
  const U rounded = bits + 0x7fffU + ((bits >> 16U) & 1U);
  return select((bits & magnitude_bits) > infinity_bits, bits | 0x40'0000U, rounded) >> 16U;
}

template <Value U>
GRADWIRE_INLINE auto bfloat_value(const U& code) {
  return from_bits(code << 16U);
}

}  // namespace detail

/// An IEEE binary16 number, for storage. Arithmetic on it is done in float.
struct Half {
  std::uint16_t bits = 0;

  Half() = default;
  GRADWIRE_INLINE explicit Half(float x) : bits(static_cast<std::uint16_t>(detail::half_code(x))) {}
  GRADWIRE_INLINE operator float() const { return detail::half_value(std::uint32_t{bits}); }
};

/// The upper half of a float, for storage. Arithmetic on it is done in float.
struct BFloat16 {
  std::uint16_t bits = 0;

  BFloat16() = default;
  GRADWIRE_INLINE explicit BFloat16(float x) : bits(static_cast<std::uint16_t>(detail::bfloat_code(x))) {}
  GRADWIRE_INLINE operator float() const { return detail::bfloat_value(std::uint32_t{bits}); }
};

}  // namespace gradwire
