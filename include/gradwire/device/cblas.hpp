#pragma once

// The host's matrix product, from any CBLAS.

#include <cblas.h>

#include <concepts>
#include <type_traits>

#include "gradwire/device/host.hpp"
#include "gradwire/device/matrix.hpp"

namespace gradwire {

/// c = alpha a b + beta c, on the library's own threads. `c` shares no memory with the others.
template <Real T>
void multiply(const Host& /*host*/, Matrix<T> a, Matrix<T> b, Matrix<T> c, std::type_identity_t<T> alpha = 1,
              std::type_identity_t<T> beta = 0) {
  const auto size = detail::GemmExtents::of(a, b, c);
  const auto call = [&](auto gemm) {
    gemm(CblasRowMajor, a.transposed ? CblasTrans : CblasNoTrans, b.transposed ? CblasTrans : CblasNoTrans,
         size.m, size.n, size.k, alpha, a.data, size.a_pitch, b.data, size.b_pitch, beta, c.data, size.n);
  };
  if constexpr (std::same_as<T, float>) {
    call(cblas_sgemm);
  } else {
    call(cblas_dgemm);
  }
}

}  // namespace gradwire
