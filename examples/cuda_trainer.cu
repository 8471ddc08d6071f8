// A CUDA trainer gives Parameters its device pointers and its stream, and picks Nccl. Each GPU gets a thread.

#include <algorithm>
#include <gradwire/nccl.cuh>
#include <iomanip>
#include <iostream>
#include <span>
#include <stdexcept>

namespace gw = gradwire;

/// The gradient of (weight - target)^2 / 2. It stands for the trainer's own kernels.
struct Backward {
  float target;

  template <class V>
  GRADWIRE_INLINE void operator()(const V& weight, V& grad) const {
    grad = weight - target;
  }
};

void train(gw::Threads& threads) {
  cudaSetDevice(threads.rank());
  const gw::Cuda gpu;  // The current GPU. gw::Cuda gpu{stream} takes a stream other than the default one.
  const gw::Buffer<float> w = gpu.allocate<float>(1000), grad = gpu.allocate<float>(1000);
  gpu.zero(std::as_writable_bytes(w.span()));

  gw::Nccl world{threads, gpu};
  gw::Parameters<float, gw::Cuda> params{gpu};
  params.add("w", w, grad);
  gw::DataParallel dp(world, params, gw::Fp16{}, gw::Sgd{.lr = 0.5f});

  const float target = 3 + static_cast<float>(2 * world.rank() + 1 - world.size());  // Their mean is 3.
  for (int step = 0; step < 20; ++step) {
    gpu.for_each(Backward{target}, std::span<const float>(w), grad.span());
    dp.queue_step();  // Returns while the GPU works.
  }
  if (!dp.wait().applied) throw std::runtime_error("training has diverged.");

  float first = 0;
  gpu.download(std::as_bytes(w.span().first(1)), std::as_writable_bytes(std::span(&first, 1)));
  if (world.rank() == 0) std::cout << "w = " << std::setprecision(3) << first << '\n';
}

int main() try { gw::run_threads(std::max(1, gw::gpu_count()), train); } catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
