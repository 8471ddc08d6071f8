#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "gradwire/compress/dense.hpp"
#include "gradwire/core/checks.hpp"
#include "gradwire/core/tensor_table.hpp"

namespace gradwire {

/// Sends each matrix as two thin factors, from one step of power iteration that starts where the last step
/// ended (Vogels et al., 2019). A tensor is a matrix of its first extent by all others. One that would not
/// shrink to less than half travels dense. Feedback sends the rest later.
struct PowerSgd {
  Count rank = 4;
  Count dense_steps = 0;  ///< So many first steps are not compressed.

  /// For gradwire's own use.
  GRADWIRE_COLD [[nodiscard]] detail::CodecTraits traits() const {
    if (rank < 1 || rank > 1024) {
      throw InvalidArgument(
          detail::text("the PowerSgd rank is ", std::int64_t{rank}, ". It must be from 1 to 1024."));
    }
    detail::require_at_least("PowerSgd's dense_steps", dense_steps, 0);
    std::string description = detail::text("powersgd:", std::int64_t{rank});
    if (dense_steps > 0) description += detail::text(" after ", std::int64_t{dense_steps}, " dense steps");
    return {.description = description,
            .block = 1,
            .feedback = true,
            .low_rank = detail::LowRank{static_cast<std::size_t>(rank), dense_steps}};
  }

  // Values without a shape are one column, which travels as it is.
  static constexpr std::size_t max_bytes(std::size_t count) { return Dense::max_bytes(count); }

  template <Device D>
  static std::size_t encode(D& device, std::span<const float> values, std::span<std::byte> message,
                            std::uint64_t seed) {
    return Dense::encode(device, values, message, seed);
  }

  template <Device D>
  static void decode_add(D& device, std::span<const std::byte> message, float factor, std::span<float> sums) {
    Dense::decode_add(device, message, factor, sums);
  }
};

namespace detail {

struct MatrixShape {
  std::size_t rows = 0;
  std::size_t columns = 0;
};

inline MatrixShape matrix_of(const Tensor& tensor) {
  const auto rows = static_cast<std::size_t>(tensor.shape.extents().front());
  return {rows, rows == 0 ? 0 : tensor.weights.size() / rows};
}

inline bool gains_from(const LowRank& codec, MatrixShape shape) {
  return 2 * (shape.rows + shape.columns) * codec.rank < shape.rows * shape.columns;
}

}  // namespace detail
}  // namespace gradwire
