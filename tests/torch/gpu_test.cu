// scripts/gpu-check builds this against a CUDA build of PyTorch.

#include <gradwire/cuda.cuh>

#include "torch/support.hpp"

TEST_CASE(
    "a module on a GPU trains as LibTorch does alone, with either optimizer, with and without overlap") {
  REQUIRE(torch::cuda::is_available());
  at::globalContext().setAllowTF32CuDNN(false);
  const at::Tensor expected = test::trained_alone(2);
  for (const int way : {0, 1, 2, 3}) {
    const bool overlap = (way & 1) != 0, ours = (way & 2) != 0;
    gw::run_threads(2, [&](gw::Threads& world) {
      CAPTURE(way);
      test::Net net(50 * world.rank());
      net.to(torch::kCUDA);
      test::to_channels_last(net.convolution);
      torch::optim::SGD optimizer = test::torch_sgd(net);
      auto params = gw::parameters(net, gw::Cuda());
      gw::GradientSync sync(world, params);
      gw::DataParallel dp(world, params, gw::Dense{}, test::our_sgd);
      for (int step = 0; step < test::steps; ++step) {
        if (overlap) ours ? dp.begin() : sync.begin();
        net.zero_grad();
        net.loss(2 * step + world.rank()).backward();
        CHECK((ours ? dp.step() : sync.average()).applied);
        if (!ours) optimizer.step();
      }
      CHECK(test::distance(test::flat(net), expected) < 1e-4);
    });
  }
}
