#pragma once

// Files hold weights in row-major order, whatever their order in memory.

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <vector>

#include "gradwire/core/dtype.hpp"
#include "gradwire/core/shape.hpp"

namespace gradwire::detail {

enum class Reorder : std::uint8_t { to_row_major, from_row_major };

/// Copies all of an array of that `shape` between row-major order and `strides`, in host memory.
inline void reorder(const Shape& shape, std::span<const std::int64_t> strides, Reorder way, View values,
                    std::span<std::byte> to) {
  const std::span<const std::byte> from = values.bytes();
  const std::size_t width = size_of(values.type()), bytes = element_count(shape).value_or(0) * width;
  const std::vector<std::int64_t>& extents = shape.extents();
  std::vector<std::int64_t> index(extents.size());
  std::int64_t place = 0;
  for (std::size_t in_order = 0; in_order < bytes; in_order += width) {
    const std::size_t strided = static_cast<std::size_t>(place) * width;
    way == Reorder::to_row_major ? std::memcpy(&to[in_order], &from[strided], width)
                                 : std::memcpy(&to[strided], &from[in_order], width);
    for (std::size_t axis = extents.size(); axis-- > 0;) {
      place += strides[axis];
      if (++index[axis] < extents[axis]) break;
      place -= extents[axis] * strides[axis];
      index[axis] = 0;
    }
  }
}

}  // namespace gradwire::detail
