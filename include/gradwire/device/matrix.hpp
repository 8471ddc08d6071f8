#pragma once

#include <cstddef>
#include <limits>
#include <span>

#include "gradwire/core/dtype.hpp"
#include "gradwire/core/error.hpp"

namespace gradwire {

/// A matrix in a device's memory, row after row. gradwire/muon.hpp adds the product of two:
///
///     multiply(device, a, b, c, alpha = 1, beta = 0);  // c = alpha a b + beta c
template <Real T>
struct Matrix {
  T* data = nullptr;
  std::size_t rows = 0, columns = 0;
  bool transposed = false;  ///< It lies column after column instead.

  [[nodiscard]] std::span<T> values() const { return {data, rows * columns}; }
  /// The transpose, in the same memory.
  [[nodiscard]] Matrix t() const { return {data, columns, rows, !transposed}; }
};

namespace detail {

/// The arguments of a row-major GEMM, checked, in the integers that BLAS takes.
struct GemmExtents {
  int m, n, k, a_pitch, b_pitch;

  template <Real T>
  static GemmExtents of(const Matrix<T>& a, const Matrix<T>& b, const Matrix<T>& c) {
    if (a.columns != b.rows || c.rows != a.rows || c.columns != b.columns || c.transposed) {
      throw InvalidArgument(text("cannot multiply ", a.rows, " x ", a.columns, " by ", b.rows, " x ",
                                 b.columns, " into ", c.transposed ? "a transposed " : "", c.rows, " x ",
                                 c.columns, "."));
    }
    const auto narrow = [](std::size_t extent) {
      if (extent > 0 && extent <= std::size_t{std::numeric_limits<int>::max()})
        return static_cast<int>(extent);
      throw InvalidArgument(text("a matrix product takes sides from 1 to 2^31 - 1, not ", extent, "."));
    };
    return {narrow(a.rows), narrow(b.columns), narrow(a.columns), narrow(a.transposed ? a.rows : a.columns),
            narrow(b.transposed ? b.rows : b.columns)};
  }
};

}  // namespace detail
}  // namespace gradwire
