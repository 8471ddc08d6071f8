// gradwire.h with tensors on a GPU. The emulator runs it.

#include <cuda_runtime.h>

#include "c/support.hpp"

using namespace test::c;

namespace {

/// A rank's GPU, with a stream and room for weights and a gradient.
class Gpu {
 public:
  static constexpr size_t rows = 8, columns = 16, count = rows * columns;

  explicit Gpu(int ordinal) {
    REQUIRE(cudaSetDevice(ordinal) == cudaSuccess);
    REQUIRE(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking) == cudaSuccess);
    REQUIRE(cudaMalloc(&weights, count * sizeof(double)) == cudaSuccess);
    REQUIRE(cudaMalloc(&gradient, count * sizeof(double)) == cudaSuccess);
  }
  Gpu(const Gpu&) = delete;
  Gpu& operator=(const Gpu&) = delete;
  ~Gpu() {
    cudaFree(weights);
    cudaFree(gradient);
    cudaStreamDestroy(stream);
  }

  template <class T>
  void copy(const void* from, void* to) const {
    CHECK(cudaMemcpyAsync(to, from, count * sizeof(T), cudaMemcpyDefault, stream) == cudaSuccess);
    CHECK(cudaStreamSynchronize(stream) == cudaSuccess);
  }

  cudaStream_t stream = nullptr;
  void *weights = nullptr, *gradient = nullptr;
};

using Make = std::function<gradwire_strategy*(gradwire_world*, gradwire_parameters*, gradwire_error*)>;

/// The weights after some steps and a round through a checkpoint, on `gpu` or else on the host.
template <class T>
std::vector<T> train(gradwire_world* world, const Gpu* gpu, const Make& make, const std::string& checkpoint,
                     gradwire_error* error) {
  std::vector<T> weights(Gpu::count), gradient(Gpu::count);
  const gradwire_type type = sizeof(T) == 4 ? GRADWIRE_F32 : GRADWIRE_F64;
  if (gpu != nullptr) gpu->copy<T>(weights.data(), gpu->weights);
  gradwire_parameters* params = gpu != nullptr ? gradwire_gpu_parameters(world, type, gpu->stream, error)
                                               : gradwire_host_parameters(world, type, error);
  add(params,
      gpu != nullptr ? tensor("w", gpu->weights, gpu->gradient, {Gpu::rows, Gpu::columns})
                     : tensor("w", weights.data(), gradient.data(), {Gpu::rows, Gpu::columns}),
      error);
  gradwire_strategy* strategy = make(world, params, error);
  if (gradwire_is_server(strategy)) gradwire_serve(strategy, error);
  for (size_t step = 0; step < 5 && !gradwire_is_server(strategy); ++step) {
    for (size_t i = 0; i < Gpu::count; ++i)
      gradient[i] = static_cast<T>((i * i + step) % 13) - static_cast<T>(own_number(world));
    if (gpu != nullptr) gpu->copy<T>(gradient.data(), gpu->gradient);
    gradwire_step(strategy, 1, nullptr, nullptr, error);
    if (step == 2) gradwire_save(strategy, checkpoint.c_str(), error);
    if (step == 3) gradwire_load(strategy, checkpoint.c_str(), error);
    if (gpu != nullptr) gpu->copy<T>(gpu->weights, weights.data());
  }
  CHECK((gradwire_is_server(strategy) || weights[3] < 0));
  gradwire_close_strategy(strategy, error);
  return weights;
}

template <class T = float>
void check_like_host(const Make& make) {
  const Folder folder;
  on_threads(3, [&](gradwire_world* world, gradwire_error* error) {
    const Gpu gpu(gradwire_rank(world));
    const std::vector<T> on_host = train<T>(world, nullptr, make, folder / "saved", error);
    gradwire_world* nccl = gradwire_nccl(world, gpu.stream, error);
    for (gradwire_world* backend : {world, nccl}) {
      const std::vector<T> on_gpu = train<T>(backend, &gpu, make, folder / "saved", error);
      for (size_t i = 0; i < Gpu::count; ++i) CHECK(on_gpu[i] == doctest::Approx(on_host[i]).epsilon(1e-4));
    }
    gradwire_close(nccl, error);
  });
}

}  // namespace

TEST_CASE("strategies from C on a GPU come to the host's weights, staged and over NCCL") {
  const Make data_parallel = [](auto* world, auto* params, auto* error) {
    return gradwire_data_parallel(world, params, "none", "adamw:lr=0.1", nullptr, error);
  };
  check_like_host(data_parallel);
  check_like_host<double>(data_parallel);
  check_like_host([](auto* world, auto* params, auto* error) {
    return gradwire_data_parallel(world, params, "none", "muon:lr=0.1", nullptr, error);
  });
  check_like_host([](auto* world, auto* params, auto* error) {
    return gradwire_diloco(world, params, "sgd:lr=0.125", "period=2, delay=1", error);
  });
  check_like_host([](auto* world, auto* params, auto* error) {
    return gradwire_parameter_server(world, params, "none", "sgd:lr=0.1", nullptr, error);
  });
}

TEST_CASE("collectives from C on a GPU's memory") {
  on_threads(2, [](gradwire_world* world, gradwire_error* error) {
    const Gpu gpu(gradwire_rank(world));
    for (const auto make : {gradwire_staged, gradwire_nccl}) {
      gradwire_world* backend = make(world, gpu.stream, error);
      Floats values(Gpu::count, own_number(world));
      gpu.copy<float>(values.data(), gpu.weights);
      gradwire_all_reduce(backend, gpu.weights, Gpu::count, GRADWIRE_F32, GRADWIRE_SUM, error);
      gradwire_wait(backend, error);
      gpu.copy<float>(gpu.weights, values.data());
      CHECK(values == Floats(Gpu::count, 3));
      gradwire_close(backend, error);
    }
  });
}

TEST_CASE("from C, another stream, the host's memory and a null communicator are refused") {
  on_threads(1, [](gradwire_world* world, gradwire_error* error) {
    const Gpu gpu(0);
    gradwire_world* nccl = gradwire_nccl(world, gpu.stream, error);
    gradwire_gpu_parameters(gradwire_split(nccl, 0, 0, error), GRADWIRE_F32, nullptr, error);
    refused(error, "another stream");
    gradwire_parameters* params = gradwire_gpu_parameters(nccl, GRADWIRE_F32, gpu.stream, error);
    float on_host = 0;
    add(params, tensor("w", &on_host, nullptr, {1}), error);
    gradwire_gradient_sync(nccl, params, "none", nullptr, error);
    refused(error, "is not in the memory of");
    gradwire_nccl_from_comm(nullptr, gpu.stream, nullptr, error);
    refused(error, "null pointer for the communicator");
    gradwire_close(nccl, error);
  });
}
