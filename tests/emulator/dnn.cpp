// cuBLAS and cuDNN by their definitions. Each call checks its shapes, and that its arrays are on the GPU.

#include <cublas_v2.h>
#include <cudnn.h>

#include <algorithm>
#include <initializer_list>
#include <vector>

#include "emulator.hpp"

using emulator::Extents;

struct cublasContext {
  cudaStream_t stream = nullptr;
};

namespace {

struct Array {
  const float* data;
  Extents extents;

  [[nodiscard]] std::size_t size() const {
    const int count = extents.n * extents.c * extents.h * extents.w;
    return static_cast<std::size_t>(count);
  }
  [[nodiscard]] bool on_gpu() const { return emulator::on_current_gpu(data, size() * sizeof(float)); }
};

int place(const Extents& e, int n, int c, int h, int w) { return ((n * e.c + c) * e.h + h) * e.w + w; }

template <class Visit>
void for_each_place(const Extents& e, const Visit& visit) {
  for (int i = 0; i < e.n * e.c * e.h * e.w; ++i)
    visit(i / (e.c * e.h * e.w), i / (e.h * e.w) % e.c, i / e.w % e.h, i % e.w);
}

/// `out = alpha * result + beta * out`, where `compute` adds the result to an array of zeros.
bool blend(cudaStream_t stream, const float* alpha, const float* beta, const Array& out,
           std::initializer_list<Array> inputs, const std::function<void(float*)>& compute) {
  if (!out.on_gpu() || !std::ranges::all_of(inputs, &Array::on_gpu)) return false;
  return emulator::enqueue_with_access(stream, [=, a = *alpha, b = *beta] {
           std::vector<float> result(out.size());
           compute(result.data());
           auto* to = const_cast<float*>(out.data);
           for (std::size_t i = 0; i < result.size(); ++i) to[i] = a * result[i] + (b == 0 ? 0 : b * to[i]);
         }) == cudaSuccess;
}

cudnnStatus_t status(bool good) { return good ? CUDNN_STATUS_SUCCESS : CUDNN_STATUS_BAD_PARAM; }

struct Window {
  Extents in, filter, out;
  int padding;

  [[nodiscard]] bool fits(const void* workspace, std::size_t bytes, std::size_t needed) const {
    return in.n == out.n && in.c == filter.c && out.c == filter.n &&
           out.h == in.h + 2 * padding - filter.h + 1 && out.w == in.w + 2 * padding - filter.w + 1 &&
           bytes >= needed && emulator::on_current_gpu(workspace, bytes);
  }

  /// Calls `visit` with the places in input, filter and output of each product.
  template <class Visit>
  void for_each_product(const Visit& visit) const {
    for_each_place(filter, [&](int k, int c, int r, int s) {
      for (int n = 0; n < out.n; ++n) {
        for (int h = std::max(0, padding - r); h < std::min(out.h, in.h + padding - r); ++h) {
          for (int w = std::max(0, padding - s); w < std::min(out.w, in.w + padding - s); ++w)
            visit(place(in, n, c, h + r - padding, w + s - padding), place(filter, k, c, r, s),
                  place(out, n, k, h, w));
        }
      }
    });
  }
};

struct Pool {
  Extents in, out;
  emulator::Pooling how;

  [[nodiscard]] bool fits() const {
    return in.n == out.n && in.c == out.c && out.h == (in.h - how.window) / how.stride + 1 &&
           out.w == (in.w - how.window) / how.stride + 1;
  }

  template <class Visit>
  void for_each_window(const Visit& visit) const {
    for_each_place(out, [&](int n, int c, int h, int w) {
      std::vector<int> window;
      for_each_place({1, 1, how.window, how.window}, [&](int /*n*/, int /*c*/, int r, int s) {
        window.push_back(place(in, n, c, h * how.stride + r, w * how.stride + s));
      });
      visit(window, place(out, n, c, h, w));
    });
  }
};

bool is_bias_of(const Extents& bias, const Extents& out) {
  return bias.c == out.c && bias.n * bias.h * bias.w == 1;
}

}  // namespace

cublasStatus_t cublasCreate(cublasHandle_t* handle) {
  return *handle = new cublasContext, CUBLAS_STATUS_SUCCESS;
}
cublasStatus_t cublasDestroy(cublasHandle_t handle) { return delete handle, CUBLAS_STATUS_SUCCESS; }
cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) {
  return handle->stream = stream, CUBLAS_STATUS_SUCCESS;
}

/// Column-major, and only for matrices without gaps.
cublasStatus_t cublasSgemm(cublasHandle_t handle, cublasOperation_t on_a, cublasOperation_t on_b, int m,
                           int n, int k, const float* alpha, const float* a, int lda, const float* b, int ldb,
                           const float* beta, float* c, int ldc) {
  const bool plain_a = on_a == CUBLAS_OP_N, plain_b = on_b == CUBLAS_OP_N;
  const bool good = lda == (plain_a ? m : k) && ldb == (plain_b ? k : n) && ldc == m &&
                    blend(handle->stream, alpha, beta, {c, {m, n, 1, 1}},
                          {{a, {m, k, 1, 1}}, {b, {k, n, 1, 1}}}, [=](float* result) {
                            for_each_place({1, 1, n, m}, [&](int /*n*/, int /*c*/, int j, int i) {
                              for (int l = 0; l < k; ++l)
                                result[i + j * m] += a[plain_a ? i + l * lda : l + i * lda] *
                                                     b[plain_b ? l + j * ldb : j + l * ldb];
                            });
                          });
  return good ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_INVALID_VALUE;
}

cudnnStatus_t cudnnConvolutionForward(cudnnHandle_t handle, const float* alpha, cudnnTensorDescriptor_t in,
                                      const float* x, cudnnFilterDescriptor_t filter, const float* w,
                                      cudnnConvolutionDescriptor_t how,
                                      cudnnConvolutionFwdAlgo_t /*algorithm*/, void* workspace,
                                      std::size_t bytes, const float* beta, cudnnTensorDescriptor_t out,
                                      float* y) {
  const Window window{*in, *filter, *out, how->padding};
  return status(window.fits(workspace, bytes, 100) &&
                blend(handle->stream, alpha, beta, {y, *out}, {{x, *in}, {w, *filter}}, [=](float* result) {
                  window.for_each_product([&](int i, int f, int o) { result[o] += x[i] * w[f]; });
                }));
}

cudnnStatus_t cudnnConvolutionBackwardFilter(cudnnHandle_t handle, const float* alpha,
                                             cudnnTensorDescriptor_t in, const float* x,
                                             cudnnTensorDescriptor_t out, const float* dy,
                                             cudnnConvolutionDescriptor_t how,
                                             cudnnConvolutionBwdFilterAlgo_t /*algorithm*/, void* workspace,
                                             std::size_t bytes, const float* beta,
                                             cudnnFilterDescriptor_t filter, float* dw) {
  const Window window{*in, *filter, *out, how->padding};
  return status(window.fits(workspace, bytes, 200) &&
                blend(handle->stream, alpha, beta, {dw, *filter}, {{x, *in}, {dy, *out}}, [=](float* result) {
                  window.for_each_product([&](int i, int f, int o) { result[f] += x[i] * dy[o]; });
                }));
}

cudnnStatus_t cudnnConvolutionBackwardData(cudnnHandle_t handle, const float* alpha,
                                           cudnnFilterDescriptor_t filter, const float* w,
                                           cudnnTensorDescriptor_t out, const float* dy,
                                           cudnnConvolutionDescriptor_t how,
                                           cudnnConvolutionBwdDataAlgo_t /*algorithm*/, void* workspace,
                                           std::size_t bytes, const float* beta, cudnnTensorDescriptor_t in,
                                           float* dx) {
  const Window window{*in, *filter, *out, how->padding};
  return status(window.fits(workspace, bytes, 300) &&
                blend(handle->stream, alpha, beta, {dx, *in}, {{w, *filter}, {dy, *out}}, [=](float* result) {
                  window.for_each_product([&](int i, int f, int o) { result[i] += w[f] * dy[o]; });
                }));
}

cudnnStatus_t cudnnConvolutionBackwardBias(cudnnHandle_t handle, const float* alpha,
                                           cudnnTensorDescriptor_t out, const float* dy, const float* beta,
                                           cudnnTensorDescriptor_t bias, float* db) {
  return status(is_bias_of(*bias, *out) &&
                blend(handle->stream, alpha, beta, {db, *bias}, {{dy, *out}}, [=, e = *out](float* result) {
                  for_each_place(e,
                                 [&](int n, int c, int h, int w) { result[c] += dy[place(e, n, c, h, w)]; });
                }));
}

cudnnStatus_t cudnnAddTensor(cudnnHandle_t handle, const float* alpha, cudnnTensorDescriptor_t bias,
                             const float* b, const float* beta, cudnnTensorDescriptor_t out, float* y) {
  return status(is_bias_of(*bias, *out) &&
                blend(handle->stream, alpha, beta, {y, *out}, {{b, *bias}}, [=, e = *out](float* result) {
                  for_each_place(e, [&](int n, int c, int h, int w) { result[place(e, n, c, h, w)] = b[c]; });
                }));
}

cudnnStatus_t cudnnPoolingForward(cudnnHandle_t handle, cudnnPoolingDescriptor_t how, const float* alpha,
                                  cudnnTensorDescriptor_t in, const float* x, const float* beta,
                                  cudnnTensorDescriptor_t out, float* y) {
  const Pool pool{*in, *out, *how};
  return status(pool.fits() && blend(handle->stream, alpha, beta, {y, *out}, {{x, *in}}, [=](float* result) {
                  pool.for_each_window([&](const std::vector<int>& window, int o) {
                    result[o] = x[std::ranges::max(window, {}, [&](int i) { return x[i]; })];
                  });
                }));
}

/// It finds the maximum by comparing the input with the output, as cuDNN may, so the output must be
/// unchanged.
cudnnStatus_t cudnnPoolingBackward(cudnnHandle_t handle, cudnnPoolingDescriptor_t how, const float* alpha,
                                   cudnnTensorDescriptor_t out, const float* y,
                                   cudnnTensorDescriptor_t out_again, const float* dy,
                                   cudnnTensorDescriptor_t in, const float* x, const float* beta,
                                   cudnnTensorDescriptor_t in_again, float* dx) {
  const Pool pool{*in, *out, *how};
  return status(pool.fits() && blend(handle->stream, alpha, beta, {dx, *in_again},
                                     {{x, *in}, {y, *out}, {dy, *out_again}}, [=](float* result) {
                                       pool.for_each_window([&](const std::vector<int>& window, int o) {
                                         const auto chosen =
                                             std::ranges::find(window, y[o], [&](int i) { return x[i]; });
                                         if (chosen != window.end()) result[*chosen] += dy[o];
                                       });
                                     }));
}
