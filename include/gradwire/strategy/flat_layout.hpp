#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "gradwire/core/range.hpp"
#include "gradwire/core/tensor_table.hpp"

namespace gradwire::detail {

struct FlatTensor {
  std::size_t slot = 0;
  Range range;
  TensorOptions options;
};

/// The trainable tensors, laid end to end in one array. Those that a codec may compress come first.
struct FlatLayout {
  std::vector<FlatTensor> tensors;
  std::size_t compressible = 0;
  std::size_t count = 0;

  GRADWIRE_COLD static FlatLayout of(std::span<const Tensor> all, std::size_t dense_below) {
    FlatLayout layout;
    for (const bool compressible : {true, false}) {
      for (std::size_t slot = 0; slot < all.size(); ++slot) {
        const TensorOptions& options = all[slot].options;
        const std::size_t size = all[slot].weights.size();
        if (size == 0 || options.frozen || (options.compress && size >= dense_below) != compressible)
          continue;
        layout.tensors.push_back({slot, {layout.count, layout.count + size}, options});
        layout.count += size;
      }
      if (compressible) layout.compressible = layout.count;
    }
    return layout;
  }
};

}  // namespace gradwire::detail
