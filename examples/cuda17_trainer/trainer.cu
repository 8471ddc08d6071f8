// A C++17 trainer with its own stream, kernels and NCCL communicator. Each GPU gets a thread.
// The one file that needs C++20 is gradwire/c/gradwire.cu, with -DGRADWIRE_WITH_NCCL.

#include <cuda_runtime.h>
#include <gradwire/gradwire.h>
#include <nccl.h>

#include <future>
#include <iomanip>
#include <iostream>
#include <stdexcept>
#include <vector>

namespace {

constexpr unsigned weight_count = 1024, block_threads = 128;

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}
void check(ncclResult_t status) {
  if (status != ncclSuccess) throw std::runtime_error(ncclGetErrorString(status));
}

struct Arrays {
  float *weights, *gradient;
  float target;
};

/// The gradient of (weight - target)^2 / 2.
__global__ void backward(Arrays model) {
  const unsigned i = blockIdx.x * block_threads + threadIdx.x;
  model.gradient[i] = model.weights[i] - model.target;
}

__global__ void update(Arrays model) {
  const unsigned i = blockIdx.x * block_threads + threadIdx.x;
  model.weights[i] -= 0.5f * model.gradient[i];
}

void launch(void (*kernel)(Arrays), const Arrays& model, cudaStream_t stream) {
  cudaLaunchConfig_t config{};
  config.gridDim = weight_count / block_threads;
  config.blockDim = block_threads;
  config.stream = stream;
  check(cudaLaunchKernelEx(&config, kernel, model));
}

/// Returns the first weight, which ends at 3, the mean of the ranks' targets.
float train(int rank, int ranks, ncclUniqueId id) {
  check(cudaSetDevice(rank));
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  ncclComm_t comm = nullptr;
  check(ncclCommInitRank(&comm, ranks, id, rank));
  void* memory = nullptr;
  check(cudaMalloc(&memory, 2 * weight_count * sizeof(float)));
  check(cudaMemsetAsync(memory, 0, weight_count * sizeof(float), stream));
  auto* weights = static_cast<float*>(memory);
  const Arrays model{weights, weights + weight_count, static_cast<float>(3 + 2 * rank + 1 - ranks)};

  gradwire_error error{};
  gradwire_world* world = gradwire_nccl_from_comm(comm, stream, nullptr, &error);
  gradwire_parameters* params = gradwire_gpu_parameters(world, GRADWIRE_F32, stream, &error);
  gradwire_tensor tensor{};
  tensor.name = "weights";
  tensor.weights = model.weights;
  tensor.gradient = model.gradient;
  tensor.shape[0] = weight_count;
  gradwire_add(params, &tensor, &error);
  gradwire_strategy* sync = gradwire_gradient_sync(world, params, "fp16", nullptr, &error);
  gradwire_step_result result{};
  for (int step = 0; step < 20; ++step) {
    launch(backward, model, stream);
    gradwire_average(sync, 1, nullptr, &result, &error);
    if (result.applied) launch(update, model, stream);
  }
  if (gradwire_close(world, &error) != GRADWIRE_OK) throw std::runtime_error(error.message);
  if (!result.applied) throw std::runtime_error("training has diverged.");

  float first = 0;
  check(cudaMemcpyAsync(&first, weights, sizeof first, cudaMemcpyDefault, stream));
  check(cudaStreamSynchronize(stream));
  check(cudaFree(memory));
  check(ncclCommDestroy(comm));
  check(cudaStreamDestroy(stream));
  return first;
}

}  // namespace

int main() try {
  int ranks = 0;
  check(cudaGetDeviceCount(&ranks));
  ncclUniqueId id{};
  check(ncclGetUniqueId(&id));
  std::vector<std::future<float>> results(static_cast<std::size_t>(ranks));
  int rank = 0;
  for (std::future<float>& result : results)
    result = std::async(std::launch::async, train, rank++, ranks, id);
  for (std::future<float>& result : results)
    std::cout << "w = " << std::setprecision(3) << result.get() << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
