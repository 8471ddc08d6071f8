#pragma once

#include <doctest/doctest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <gradwire/core/error.hpp>
#include <gradwire/core/function_ref.hpp>
#include <gradwire/device/isa.hpp>
#include <initializer_list>
#include <random>
#include <span>
#include <string>
#include <utility>
#include <vector>

namespace gw = gradwire;

namespace test {

using Floats = std::vector<float>;
using Doubles = std::vector<double>;

// These work on bits, so that the tests keep their meaning under -ffast-math.

inline bool is_nan(float x) {
  const volatile auto bits = std::bit_cast<std::uint32_t>(x);
  return (bits & 0x7fff'ffffU) > 0x7f80'0000U;
}
inline float float_with(std::uint32_t bits) {
  const volatile std::uint32_t hidden = bits;
  return std::bit_cast<float>(std::uint32_t{hidden});
}
inline float nan() { return float_with(0x7fc0'0000); }
inline float infinity() { return float_with(0x7f80'0000); }

template <class T>
bool same_bits(const std::vector<T>& a, const std::vector<T>& b) {
  return a.size() == b.size() && (a.empty() || std::memcmp(a.data(), b.data(), a.size() * sizeof(T)) == 0);
}

/// Whether this build's flags keep subnormal floats.
#if defined(__FAST_MATH__)
inline constexpr bool has_subnormals = false;
#else
inline constexpr bool has_subnormals = true;
#endif

inline Floats normal(std::size_t count, std::uint64_t seed, float deviation = 1) {
  std::mt19937_64 random(seed);
  std::normal_distribution<float> distribution(0, deviation);
  Floats values(count);
  for (float& value : values) value = distribution(random);
  return values;
}

/// The largest difference between two arrays. It is huge if their lengths differ, or if either has a NaN.
template <class A, class B>
double distance(const std::vector<A>& a, const std::vector<B>& b) {
  constexpr double huge = 1e300;
  if (a.size() != b.size()) return huge;
  double most = 0;
  for (std::size_t i = 0; i < a.size(); ++i) {
    if (is_nan(static_cast<float>(a[i])) || is_nan(static_cast<float>(b[i]))) return huge;
    most = std::max(most, std::abs(static_cast<double>(a[i]) - static_cast<double>(b[i])));
  }
  return most;
}

/// The portable instruction set, and the tuned one if this processor has it.
inline std::vector<gw::Isa> instruction_sets() {
  if (gw::best_isa() == gw::Isa::portable) return {gw::Isa::portable};
  return {gw::Isa::portable, gw::best_isa()};
}

/// Checks that `action` throws an `E` whose message holds each of `parts`.
template <class E = gw::Error>
void check_error(gw::detail::FunctionRef<void()> action, std::initializer_list<std::string> parts) {
  std::string message;
  try {
    action();
  } catch (const E& error) {
    message = error.what();
  }
  for (const std::string& part : parts) {
    CHECK_MESSAGE(message.find(part) != std::string::npos, "wanted an error with: ", part,
                  "\n  got: ", message);
  }
}

}  // namespace test
