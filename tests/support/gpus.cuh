#pragma once

// The tests in tests/cuda are built twice: by nvcc for a GPU, and by the host's compiler for the emulator.

#include <functional>
#include <gradwire/cuda.cuh>
#include <memory>
#include <span>
#include <vector>

#include "support/worlds.hpp"

namespace test {

inline void succeed(cudaError_t result) { gw::detail::check_cuda(result, "do what a test asked"); }

/// Makes a GPU the current one, with a stream that does not wait for the default stream. Where there are too
/// few GPUs, ranks share them.
class Gpu {
 public:
  explicit Gpu(int number = 0) : stream_(open(number), cudaStreamDestroy), cuda(stream_.get()) {}

 private:
  static cudaStream_t open(int number) {
    cudaStream_t stream = nullptr;
    succeed(cudaSetDevice(number % std::max(1, gw::gpu_count())));
    succeed(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    return stream;
  }

  std::unique_ptr<std::remove_pointer_t<cudaStream_t>, cudaError_t (*)(cudaStream_t)> stream_;

 public:
  gw::Cuda cuda;
};

/// Enough elements for a second turn of each kernel's loop over the grid.
inline std::size_t past_the_grid(const gw::Cuda& gpu) {
  return 140'003 * static_cast<std::size_t>(gpu.queue().attribute(cudaDevAttrMultiProcessorCount));
}

template <class T>
std::vector<std::remove_const_t<T>> download(const gw::Cuda& gpu, std::span<T> from) {
  std::vector<std::remove_const_t<T>> values(from.size());
  gpu.download(std::as_bytes(from), std::as_writable_bytes(std::span(values)));
  return values;
}

/// An array on the GPU that ends where its allocation does, and starts `offset` elements into it.
template <gw::Element T>
class OnGpu {
 public:
  OnGpu(const gw::Cuda& gpu, const std::vector<T>& values, std::size_t offset = 0)
      : gpu_(&gpu), memory_(gpu.allocate<T>(offset + values.size())), offset_(offset) {
    set(values);
  }

  [[nodiscard]] std::span<T> span() const { return memory_.span().subspan(offset_); }
  [[nodiscard]] std::span<const T> view() const { return span(); }
  [[nodiscard]] std::vector<T> get() const { return download(*gpu_, view()); }
  void set(const std::vector<T>& values) const {
    gpu_->upload(std::as_bytes(std::span(values)), std::as_writable_bytes(span()));
  }

 private:
  const gw::Cuda* gpu_;
  gw::Buffer<T> memory_;
  std::size_t offset_;
};

using GpuBody = std::function<void(gw::AnyBackend&, gw::Cuda&)>;

/// Runs `body` on every rank of each backend that takes a GPU's memory: `Staged` over each host backend, and
/// `Nccl` made in each way, where its ranks can have a GPU each.
void on_every_gpu_backend(const std::vector<int>& sizes, const GpuBody& body);

}  // namespace test
