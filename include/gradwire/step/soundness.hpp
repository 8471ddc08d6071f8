// Whether weights are fit to be used or saved.

#pragma once

#include <cstdint>
#include <cstring>
#include <limits>
#include <string_view>

#include "gradwire/step/replica_check.hpp"

namespace gradwire::detail {

/// Whether floats in host memory hold a NaN or positive infinity. Negative infinity may be a mask.
GRADWIRE_COLD inline bool has_diverged(View values) {
  const auto scan = [bytes = values.bytes()]<class Word>(Word infinity) {
    bool diverged = false;
    for (std::size_t at = 0; at < bytes.size(); at += sizeof(Word)) {
      Word word = 0;
      std::memcpy(&word, &bytes[at], sizeof word);
      diverged |= word == infinity || (word & (std::numeric_limits<Word>::max() >> 1U)) > infinity;
    }
    return diverged;
  };
  switch (values.type()) {
    case DType::f16: return scan(std::uint16_t{0x7c00});
    case DType::bf16: return scan(std::uint16_t{0x7f80});
    case DType::f32: return scan(infinity_bits);
    default: return scan(std::uint64_t{0x7ff} << 52U);
  }
}

/// The first tensor that trains and `has_diverged`, if any.
GRADWIRE_COLD inline const Tensor* first_diverged(const AnyParameters& parameters) {
  parameters.follow_weights();
  for (const Tensor& tensor : parameters.tensors()) {
    bool diverged = false;
    read_in_chunks(parameters, tensor.options.frozen ? View() : tensor.weights,
                   [&](View chunk, std::size_t /*place*/) { diverged |= has_diverged(chunk); });
    if (diverged) return &tensor;
  }
  return nullptr;
}

GRADWIRE_COLD [[noreturn]] inline void refuse_torn_weights(std::string_view where = "") {
  throw Error(text("a failure has left the weights", where,
                   " partly written, so they are those of no step. Load a checkpoint."));
}

}  // namespace gradwire::detail
