#pragma once

// Files hold weights in row-major order, whatever their order in memory.

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <vector>

#include "gradwire/core/tensor_table.hpp"

namespace gradwire::detail {

enum class Reorder : std::uint8_t { to_row_major, from_row_major };

/// Reorders the values of a strided tensor. Both arrays are in host memory, and as large as the tensor.
inline void reorder(const Tensor& tensor, Reorder way, std::span<const std::byte> from,
                    std::span<std::byte> to) {
  const std::size_t width = size_of(tensor.weights.type());
  const std::vector<std::int64_t>& extents = tensor.shape.extents();
  std::vector<std::int64_t> index(extents.size());
  std::int64_t place = 0;
  for (std::size_t in_order = 0; in_order < to.size(); in_order += width) {
    const std::size_t strided = static_cast<std::size_t>(place) * width;
    way == Reorder::to_row_major ? std::memcpy(&to[in_order], &from[strided], width)
                                 : std::memcpy(&to[strided], &from[in_order], width);
    for (std::size_t axis = extents.size(); axis-- > 0;) {
      place += tensor.strides[axis];
      if (++index[axis] < extents[axis]) break;
      place -= extents[axis] * tensor.strides[axis];
      index[axis] = 0;
    }
  }
}

}  // namespace gradwire::detail
