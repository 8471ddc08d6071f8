#include <gradwire/core/half.hpp>

#include "support/checks.hpp"

namespace {

/// The value of a finite code, from the definition of a binary format.
double value_by_definition(std::uint32_t code, int fraction_bits) {
  const int bias = (1 << (14 - fraction_bits)) - 1;
  const auto exponent = static_cast<int>(code & 0x7fffU) >> fraction_bits;
  const auto fraction = static_cast<int>(code) & ((1 << fraction_bits) - 1);
  const double size = exponent == 0
                          ? std::ldexp(fraction, 1 - bias - fraction_bits)
                          : std::ldexp(fraction + (1 << fraction_bits), exponent - bias - fraction_bits);
  return code >= 0x8000 ? -size : size;
}

template <class T>
constexpr int fraction_bits = std::same_as<T, gw::Half> ? 10 : 7;
template <class T>
constexpr std::uint32_t infinity_code = std::same_as<T, gw::Half> ? 0x7c00 : 0x7f80;

}  // namespace

TEST_CASE_TEMPLATE("every 16-bit code has its value, and floats round to the nearest, ties to even", T,
                   gw::Half, gw::BFloat16) {
  int wrong = 0;
  const std::uint32_t first = test::has_subnormals || std::same_as<T, gw::Half> ? 0 : 0x80;
  for (std::uint32_t code = first; code < infinity_code<T>; ++code) {
    const auto value = static_cast<float>(value_by_definition(code, fraction_bits<T>));
    const auto middle =
        static_cast<float>((double{value} + value_by_definition(code + 1, fraction_bits<T>)) / 2);
    const auto middle_bits = std::bit_cast<std::uint32_t>(middle);
    wrong += float{std::bit_cast<T>(static_cast<std::uint16_t>(code))} != value;
    wrong += T(value).bits != code;
    wrong += T(test::float_with(std::bit_cast<std::uint32_t>(value) | 0x8000'0000U)).bits != (code | 0x8000U);
    wrong += T(test::float_with(middle_bits - 1)).bits != code;
    wrong += T(middle).bits != code + code % 2;
    wrong += T(test::float_with(middle_bits + 1)).bits != code + 1;
  }
  CHECK(wrong == 0);
}

TEST_CASE_TEMPLATE("16-bit floats keep infinity and NaN", T, gw::Half, gw::BFloat16) {
  CHECK(T(test::infinity()).bits == infinity_code<T>);
  CHECK(std::bit_cast<std::uint32_t>(float{T(test::infinity())}) == 0x7f80'0000);
  for (const std::uint32_t bits : {0x7fc0'0000U, 0x7f80'0001U, 0xffff'ffffU})
    CHECK(test::is_nan(T(test::float_with(bits))));
}
