#pragma once

// The CUDA runtime, with errors as exceptions and resources that free themselves.

#include <cuda_runtime.h>

#include <algorithm>
#include <cstddef>
#include <memory>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>

#include "gradwire/core/buffer.hpp"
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

/// Makes a GPU this thread's current one until the end of the scope.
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

/// The one entry point of all kernels, which are functors. They use plain arrays, since std::array's members
/// are host functions.
template <class Kernel>
__global__ void __launch_bounds__(block_threads) run_on_gpu(const __grid_constant__ Kernel kernel) {
  kernel();
}

/// The caller's stream, and the GPU that it belongs to. A sync's copies of it can be diverted together.
class Stream {
 public:
  GRADWIRE_COLD explicit Stream(cudaStream_t stream) : stream_(stream) {
    int count = 0;
    if (const cudaError_t result = cudaGetDeviceCount(&count); result != cudaSuccess)
      throw Error(text("there is no GPU to use, or no driver for it: ", describe(result)));
    check_cuda(cudaGetDevice(&gpu_), "name the current GPU");
    processors_ = static_cast<std::size_t>(attribute(cudaDevAttrMultiProcessorCount));
  }

  [[nodiscard]] cudaStream_t handle() const { return diverted() ? *detour_ : stream_; }
  [[nodiscard]] int gpu() const { return gpu_; }
  bool operator==(const Stream& other) const { return stream_ == other.stream_ && gpu_ == other.gpu_; }

  /// A copy that can be diverted, with all copies made of it.
  GRADWIRE_COLD [[nodiscard]] Stream divertible() const {
    Stream copy = *this;
    copy.detour_ = std::make_shared<cudaStream_t>(nullptr);
    return copy;
  }
  /// Null ends the detour.
  void divert(cudaStream_t to) const { *detour_ = to; }
  [[nodiscard]] bool diverted() const { return detour_ && *detour_ != nullptr; }

  [[nodiscard]] int attribute(cudaDeviceAttr which) const {
    int value = 0;
    check_cuda(cudaDeviceGetAttribute(&value, which, gpu_), "describe the GPU");
    return value;
  }

  /// A block for each tile, up to so many per multiprocessor. Kernels loop over what is left.
  [[nodiscard]] unsigned blocks_for(std::size_t tiles, std::size_t per_processor = 64) const {
    return static_cast<unsigned>(std::min(tiles, per_processor * processors_));
  }

  template <class Kernel>
    requires std::is_trivially_copyable_v<Kernel>
  void launch(unsigned blocks, const Kernel& kernel) const {
    if (blocks == 0) return;
    const GpuScope scope(gpu_);
    cudaLaunchConfig_t config{};
    config.gridDim = dim3(blocks);
    config.blockDim = dim3(block_threads);
    config.stream = handle();
    check_cuda(cudaLaunchKernelEx(&config, run_on_gpu<Kernel>, kernel), "launch a kernel");
  }

  /// Between any two kinds of memory. The two do not overlap.
  void copy(std::span<const std::byte> from, std::byte* to) const {
    if (from.empty()) return;
    const GpuScope scope(gpu_);
    check_cuda(cudaMemcpyAsync(to, from.data(), from.size(), cudaMemcpyDefault, handle()), "copy memory");
  }

  void fill(std::span<std::byte> bytes, std::byte value) const {
    if (bytes.empty()) return;
    const GpuScope scope(gpu_);
    check_cuda(cudaMemsetAsync(bytes.data(), static_cast<int>(value), bytes.size(), handle()), "fill memory");
  }

  [[nodiscard]] bool busy() const {
    const GpuScope scope(gpu_);
    return not_ready(cudaStreamQuery(handle()));
  }

  void wait() const {
    const GpuScope scope(gpu_);
    check_cuda(cudaStreamSynchronize(handle()), "run what was queued");
  }

  // Memory is not freed in stream order, since a caller may destroy the stream first.

  template <Element T>
  [[nodiscard]] Buffer<T> allocate(std::size_t count) const {
    return {obtain(count, sizeof(T), "the GPU", cudaMalloc, cudaFree), count};
  }

  /// Host memory that the GPU reads and writes by itself.
  template <Element T>
  [[nodiscard]] Buffer<T> allocate_pinned(std::size_t count) const {
    return {obtain(count, sizeof(T), "pinned host memory", cudaMallocHost, cudaFreeHost), count};
  }

 private:
  GRADWIRE_COLD std::shared_ptr<std::byte> obtain(std::size_t count, std::size_t element_size,
                                                  std::string_view where,
                                                  cudaError_t (*get)(void**, std::size_t),
                                                  cudaError_t (*free)(void*)) const {
    const std::size_t bytes = checked_bytes(count, element_size);
    if (bytes == 0) return nullptr;
    const GpuScope scope(gpu_);
    void* memory = nullptr;
    check_cuda(get(&memory, bytes), text("allocate ", bytes, " bytes of ", where));
    return {static_cast<std::byte*>(memory), free};
  }

  cudaStream_t stream_;
  std::shared_ptr<cudaStream_t> detour_;
  int gpu_ = 0;
  std::size_t processors_ = 1;
};

/// A point in a stream.
class Event {
 public:
  GRADWIRE_COLD explicit Event(Stream stream) : stream_(std::move(stream)) {
    const GpuScope scope(stream_.gpu());
    cudaEvent_t event = nullptr;
    check_cuda(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "create an event");
    event_.reset(event);
  }

  void record() { record(stream_.handle()); }

  /// On another stream of the same GPU.
  void record(cudaStream_t stream) {
    const GpuScope scope(stream_.gpu());
    check_cuda(cudaEventRecord(event_.get(), stream), "record an event");
  }

  /// What is queued on `stream` from now on waits for the point last recorded.
  void hold_up(cudaStream_t stream) const {
    const GpuScope scope(stream_.gpu());
    check_cuda(cudaStreamWaitEvent(stream, event_.get(), 0), "order two streams");
  }

  [[nodiscard]] bool pending() const { return not_ready(cudaEventQuery(event_.get())); }

 private:
  struct Destroy {
    void operator()(cudaEvent_t event) const { cudaEventDestroy(event); }
  };

  Stream stream_;
  std::unique_ptr<std::remove_pointer_t<cudaEvent_t>, Destroy> event_;
};

}  // namespace gradwire::detail
