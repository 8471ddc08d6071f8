#include <algorithm>
#include <gradwire/nccl.cuh>

#include "bench.hpp"

void perf::run_on_gpu(const Settings& settings, gw::AnyBackend& world, const Work& work) {
  const int gpus = gw::gpu_count();
  if (gpus > 0) gw::detail::check_cuda(cudaSetDevice(world.local_rank() % gpus), "choose a GPU");
  const gw::Cuda gpu;
  if (settings.backend == "nccl" && world.local_size() > gpus) {
    throw gw::Error(gw::detail::text("nccl needs a GPU for each of this host's ", world.local_size(),
                                     " ranks, and finds ", gpus,
                                     ". With --backend staged, ranks share them."));
  }
  gw::AnyBackend backend =
      settings.backend == "nccl" ? gw::AnyBackend(gw::Nccl{world, gpu}) : gw::Staged{world, gpu};
  work(backend, BenchOn(gpu));
}
