#pragma once

// A GPU's matrix product, from cuBLAS.

#include <cublas_v2.h>

#include <concepts>
#include <memory>
#include <string_view>
#include <type_traits>

#include "gradwire/device/cuda.cuh"
#include "gradwire/device/matrix.hpp"

namespace gradwire {
namespace detail {

inline void check_cublas(cublasStatus_t status, std::string_view attempt) {
  if (status != CUBLAS_STATUS_SUCCESS)
    throw Error(text("cuBLAS failed to ", attempt, ": ", cublasGetStatusString(status), "."));
}

GRADWIRE_COLD inline std::shared_ptr<void> start_cublas() {
  cublasHandle_t handle = nullptr;
  check_cublas(cublasCreate(&handle), "start");
  std::shared_ptr<void> owner(handle, cublasDestroy);
  check_cublas(cublasSetMathMode(handle, CUBLAS_TF32_TENSOR_OP_MATH), "turn on tensor cores");
  return owner;
}

}  // namespace detail

/// c = alpha a b + beta c, on the device's stream. `c` shares no memory with the others. Floats go through
/// the tensor cores as TF32, with 11 significant bits, and are summed in float.
template <Real T>
void multiply(const Cuda& gpu, Matrix<T> a, Matrix<T> b, Matrix<T> c, std::type_identity_t<T> alpha = 1,
              std::type_identity_t<T> beta = 0) {
  const auto size = detail::GemmExtents::of(a, b, c);
  const detail::GpuScope scope(gpu.ordinal());
  if (!gpu.blas()) gpu.blas() = detail::start_cublas();
  auto* const handle = static_cast<cublasHandle_t>(gpu.blas().get());
  detail::check_cublas(cublasSetStream(handle, gpu.stream()), "take a stream");
  // cuBLAS is column-major, so it is asked for the transpose of the product.
  const cublasOperation_t second = a.transposed ? CUBLAS_OP_T : CUBLAS_OP_N,
                          first = b.transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
  if constexpr (std::same_as<T, float>) {
    detail::check_cublas(cublasSgemm(handle, first, second, size.n, size.m, size.k, &alpha, b.data,
                                     size.b_pitch, a.data, size.a_pitch, &beta, c.data, size.n),
                         "multiply");
  } else {
    detail::check_cublas(cublasDgemm(handle, first, second, size.n, size.m, size.k, &alpha, b.data,
                                     size.b_pitch, a.data, size.a_pitch, &beta, c.data, size.n),
                         "multiply");
  }
}

}  // namespace gradwire
