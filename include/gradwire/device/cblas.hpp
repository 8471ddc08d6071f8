#pragma once

// The host's matrix product, from any CBLAS.

#include <cblas.h>

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <type_traits>

#include "gradwire/device/host.hpp"
#include "gradwire/device/matrix.hpp"

namespace gradwire {
namespace detail {

/// `multiply` for some `rows` of `c`, and of those only the first `columns`.
template <Real T>
void multiply_block(Matrix<T> a, Matrix<T> b, Matrix<T> c, T alpha, T beta, Range rows, std::size_t columns) {
  const auto size = GemmExtents::of(a, b, c);
  const auto call = [&](auto gemm) {
    gemm(CblasRowMajor, a.transposed ? CblasTrans : CblasNoTrans, b.transposed ? CblasTrans : CblasNoTrans,
         static_cast<int>(rows.size()), static_cast<int>(columns), size.k, alpha,
         a.data + rows.begin * (a.transposed ? 1 : a.columns), size.a_pitch, b.data, size.b_pitch, beta,
         c.data + rows.begin * c.columns, size.n);
  };
  if constexpr (std::same_as<T, float>) {
    call(cblas_sgemm);
  } else {
    call(cblas_dgemm);
  }
}

}  // namespace detail

/// c = alpha a b + beta c, on the library's own threads. `c` shares no memory with the others.
template <Real T>
void multiply(const Host& /*host*/, Matrix<T> a, Matrix<T> b, Matrix<T> c, std::type_identity_t<T> alpha = 1,
              std::type_identity_t<T> beta = 0) {
  detail::multiply_block(a, b, c, alpha, beta, {0, c.rows}, c.columns);
}

/// The same for a result that is known to be symmetric. It computes bands of rows up to the diagonal, and
/// mirrors them.
template <Real T>
void multiply_symmetric(const Host& /*host*/, Matrix<T> a, Matrix<T> b, Matrix<T> c,
                        std::type_identity_t<T> alpha = 1, std::type_identity_t<T> beta = 0) {
  constexpr std::size_t least_band = 64, most_bands = 8, line = 16;
  const std::size_t side = c.rows;
  const auto count = static_cast<int>(std::clamp<std::size_t>(side / least_band, 1, most_bands));
  for (int number = 0; number < count; ++number) {
    const detail::Range band = detail::Partition{side, count, line}[number];
    detail::multiply_block(a, b, c, alpha, beta, band, band.end);
    for (std::size_t first = band.begin; first < band.end; first += line) {
      const std::size_t end = std::min(first + line, band.end);
      for (std::size_t column = 0; column < band.begin; ++column) {
        for (std::size_t row = first; row < end; ++row)
          c.data[column * side + row] = c.data[row * side + column];
      }
    }
  }
}

}  // namespace gradwire
