#pragma once

#include <cstdint>
#include <string>

#include "gradwire/compress/block_codec.hpp"

namespace gradwire {
namespace detail {

struct SignFormat {
  static constexpr unsigned bits = 1;
  static std::string describe() { return "sign"; }

  template <class Block>
  GRADWIRE_INLINE static float fit(const Block& block) {
    const FixedPoint fixed(block.largest);
    return fixed.value(to_float(block.sum(fixed)) / to_float(block.count));
  }

  template <Value V>
  GRADWIRE_INLINE static Bits<V> code(const V& x, float /*scale*/, const Bits<V>& /*random*/) {
    return select(to_bits(x) > sign_bit, Bits<V>(1), Bits<V>(0));
  }

  template <Value U>
  GRADWIRE_INLINE static auto value(const U& code, float scale) {
    return from_bits((code << 31U) | to_bits(scale));
  }
};

}  // namespace detail

/// One bit per value, which stands for plus or minus its block's mean magnitude (Karimireddy et al., 2019).
/// Zero counts as positive. Feedback sends the difference later.
struct Sign : BlockCodec<detail::SignFormat> {
  static constexpr bool feedback = true;
};

}  // namespace gradwire
