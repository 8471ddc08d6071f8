#pragma once

// The CUDA runtime, with errors as exceptions.

#include <cuda_runtime.h>

#include <cstddef>
#include <string>
#include <string_view>
#include <type_traits>

#include "gradwire/core/error.hpp"

namespace gradwire::detail {

GRADWIRE_COLD inline std::string describe(cudaError_t error) {
  cudaGetLastError();  // The caller's own checks would otherwise find it again.
  return text(cudaGetErrorString(error), " (", cudaGetErrorName(error), ").");
}

inline void check_cuda(cudaError_t result, std::string_view attempt) {
  if (result != cudaSuccess) throw Error(text("CUDA failed to ", attempt, ": ", describe(result)));
}

/// Whether the result of a query says that there is work left.
inline bool not_ready(cudaError_t result) {
  if (result == cudaErrorNotReady) return true;
  check_cuda(result, "run what was queued");
  return false;
}

/// Makes a GPU this thread's current one until the end of the scope. To go back to a GPU opens a context on
/// it, and a new thread starts on GPU 0, so each thread of gradwire's first calls `Cuda::make_current`.
class GpuScope {
 public:
  explicit GpuScope(int gpu) : gpu_(gpu) {
    check_cuda(cudaGetDevice(&previous_), "name the current GPU");
    if (previous_ != gpu_) check_cuda(cudaSetDevice(gpu_), "choose the GPU");
  }
  GpuScope(const GpuScope&) = delete;
  GpuScope& operator=(const GpuScope&) = delete;
  ~GpuScope() {
    if (previous_ != gpu_) cudaSetDevice(previous_);
  }

 private:
  int gpu_;
  int previous_ = 0;
};

inline constexpr unsigned warp_threads = 32;
inline constexpr unsigned block_threads = 128;

/// A block's place among the blocks of one kernel, which may share its launch with others.
struct Grid {
  unsigned block, blocks;

  [[nodiscard]] __device__ std::size_t thread() const {
    return std::size_t{block} * block_threads + threadIdx.x;
  }
  [[nodiscard]] __device__ std::size_t threads() const { return std::size_t{blocks} * block_threads; }
};

/// Kernels are functors of a `Grid`. They use plain arrays, since std::array's members are host functions.
template <class K>
concept Kernel = std::is_trivially_copyable_v<K>;

/// The one entry point of all kernels.
template <Kernel K>
__global__ void __launch_bounds__(block_threads) run_on_gpu(const K __grid_constant__ kernel) {
  kernel(Grid{blockIdx.x, gridDim.x});
}

/// On a stream of the current GPU.
template <Kernel K>
void launch_on(cudaStream_t stream, unsigned blocks, const K& kernel) {
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(blocks);
  config.blockDim = dim3(block_threads);
  config.stream = stream;
  check_cuda(cudaLaunchKernelEx(&config, run_on_gpu<K>, kernel), "launch a kernel");
}

}  // namespace gradwire::detail
