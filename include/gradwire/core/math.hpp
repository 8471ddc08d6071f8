#pragma once

// The functions that formulas may call, for single values. device/pack.hpp has the same set for SIMD packs.

#include <cmath>
#include <concepts>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "gradwire/core/inline.hpp"

namespace gradwire {

/// The types in which sums and updates are computed.
template <class T>
concept Real = std::same_as<T, float> || std::same_as<T, double>;

namespace detail {

template <class T>
concept Arithmetic = Real<T> || std::same_as<T, std::uint32_t> || std::same_as<T, std::uint64_t>;

}  // namespace detail

template <detail::Arithmetic T>
GRADWIRE_INLINE T select(bool condition, T chosen, std::type_identity_t<T> otherwise) {
  return condition ? chosen : otherwise;
}

template <detail::Arithmetic T>
GRADWIRE_INLINE T min(T a, std::type_identity_t<T> b) {
  return a < b ? a : b;
}

template <detail::Arithmetic T>
GRADWIRE_INLINE T max(T a, std::type_identity_t<T> b) {
  return a > b ? a : b;
}

template <Real T>
GRADWIRE_INLINE T abs(T x) {
  return std::fabs(x);
}

template <Real T>
GRADWIRE_INLINE T sqrt(T x) {
  return std::sqrt(x);
}

/// -1, 0 or 1.
template <Real T>
GRADWIRE_INLINE T sign(T x) {
  return T(x > 0) - T(x < 0);
}

GRADWIRE_INLINE std::uint32_t to_bits(float x) {
  std::uint32_t bits = 0;
  std::memcpy(&bits, &x, sizeof bits);
  return bits;
}

GRADWIRE_INLINE float from_bits(std::uint32_t bits) {
  float x = 0;
  std::memcpy(&x, &bits, sizeof x);
  return x;
}

/// Rounds toward zero. Like `to_float`, it is defined from 0 up to 2^31.
GRADWIRE_INLINE std::uint32_t to_uint(float x) { return static_cast<std::uint32_t>(x); }
GRADWIRE_INLINE float to_float(std::uint32_t n) { return static_cast<float>(n); }

namespace detail {

/// What a formula computes on: one number, or a pack of them.
template <class V>
concept Value = requires(V v) { v* v + v; };

/// The unsigned integers that go with the floats `V`.
template <class V>
using Bits = decltype(to_bits(std::declval<V>()));

inline constexpr std::uint32_t sign_bit = 0x8000'0000;
inline constexpr std::uint32_t magnitude_bits = 0x7fff'ffff;
inline constexpr std::uint32_t infinity_bits = 0x7f80'0000;

/// The bits of |x|, read through a volatile so that -ffast-math cannot assume them to be finite.
GRADWIRE_INLINE std::uint64_t opaque_magnitude(double x) {
  std::uint64_t bits = 0;
  std::memcpy(&bits, &x, sizeof bits);
  const volatile std::uint64_t seen = bits;
  return seen << 1U >> 1U;
}

GRADWIRE_INLINE bool is_finite(double x) { return opaque_magnitude(x) < 0x7ff0'0000'0000'0000; }
GRADWIRE_INLINE bool is_nan(double x) { return opaque_magnitude(x) > 0x7ff0'0000'0000'0000; }

/// A NaN that -ffast-math cannot assume away.
GRADWIRE_INLINE double not_a_number() {
  const volatile std::uint64_t hidden = 0x7ff8'0000'0000'0000;
  const std::uint64_t bits = hidden;
  double nan = 0;
  std::memcpy(&nan, &bits, sizeof nan);
  return nan;
}

}  // namespace detail
}  // namespace gradwire
