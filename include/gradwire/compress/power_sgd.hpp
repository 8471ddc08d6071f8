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

  using Builtin = PowerSgd;  ///< For gradwire's own use.

  static constexpr bool feedback = true;
  static constexpr std::size_t rounds = 2;

  void validate() const {
    if (rank < 1 || rank > 1024) {
      throw InvalidArgument(
          detail::text("the PowerSgd rank is ", std::int64_t{rank}, ". It must be from 1 to 1024."));
    }
    detail::require_at_least("PowerSgd's dense_steps", dense_steps, 0);
  }

  GRADWIRE_COLD [[nodiscard]] std::string describe() const {
    std::string description = detail::text("powersgd:", std::int64_t{rank});
    if (dense_steps > 0) description += detail::text(" after ", std::int64_t{dense_steps}, " dense steps");
    return description;
  }

  [[nodiscard]] std::size_t factor_length(MatrixShape shape, std::size_t round) const {
    const auto vectors = static_cast<std::size_t>(rank);
    if (2 * (shape.rows + shape.columns) * vectors >= shape.rows * shape.columns) return 0;
    return vectors * (round == 0 ? shape.rows : shape.columns);
  }

  /// With M this rank's matrix and Q the right factor of the last step, the left one is P = M orth(Q), and
  /// then the right one is Q = M' orth(P). The mean is P Q'.
  template <Device D>
  void find_factor(D& device, MatrixShape shape, std::size_t round, std::span<float> matrix,
                   Factors factors) const {
    const Factored m = factored(shape, matrix, factors);
    if (round == 0) {
      device.orthonormalize(m.right, m.rank, m.columns);
      device.find_left(m);
    } else {
      device.orthonormalize(m.left, m.rank, m.rows);
      device.find_right(m);
    }
  }

  template <Device D>
  void expand(D& device, MatrixShape shape, Factors factors, std::size_t first_row,
              std::span<float> rows) const {
    Factored m = factored(shape, rows, factors);
    m.left += first_row;
    m.rows = rows.size() / shape.columns;
    device.expand(m);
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

  [[nodiscard]] Factored factored(MatrixShape shape, std::span<float> matrix, Factors factors) const {
    return {matrix.data(), factors[0].data(), factors[1].data(),
            shape.rows,    shape.columns,     static_cast<std::size_t>(rank),
            shape.rows};
  }
};

}  // namespace gradwire
