#pragma once

#include <cstdint>
#include <string>

#include "gradwire/compress/block_codec.hpp"

namespace gradwire {
namespace detail {

/// The mean magnitude is summed in fixed point, which gives the same bits in any order, and so on any device.
struct SignFormat {
  static constexpr unsigned bits = 1;
  static std::string describe() { return "sign"; }

  template <Value V>
  GRADWIRE_INLINE static Bits<V> term(const V& x, float largest) {
    return to_uint(abs(x * inverse_power_near(largest)) * one);
  }

  GRADWIRE_INLINE static float scale(float largest, std::uint32_t terms, std::uint32_t count) {
    // The limit on its bits keeps -ffast-math from multiplying first, which could overflow.
    const std::uint32_t mean = min(to_bits(to_float(terms) / (one * to_float(count))), to_bits(4.0f));
    return min(from_bits(mean) * from_bits(power_near(largest)), largest);
  }

  template <Value V>
  GRADWIRE_INLINE static Bits<V> code(const V& x, float /*scale*/, const Bits<V>& /*random*/) {
    return select(to_bits(x) > sign_bit, Bits<V>(1), Bits<V>(0));
  }

  template <Value U>
  GRADWIRE_INLINE static auto value(const U& code, float scale) {
    return from_bits((code << 31U) | to_bits(scale));
  }

 private:
  static constexpr float one = 0x1p21f;  ///< A block's terms are below 4 of these, and their sum below 2^31.
};

}  // namespace detail

/// One bit per value, which stands for plus or minus its block's mean magnitude (Karimireddy et al., 2019).
/// Zero counts as positive. Feedback sends the difference later.
struct Sign : BlockCodec<detail::SignFormat> {
  static constexpr bool feedback = true;
};

}  // namespace gradwire
