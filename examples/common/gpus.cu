#include <algorithm>
#include <gradwire/nccl.cuh>

#include "gpu.hpp"

namespace gw = gradwire;

namespace train {
namespace {

/// The ranks of a host take its GPUs in turn.
gw::Cuda choose_gpu(int local_rank) {
  const cudaError_t result = cudaSetDevice(local_rank % count_gpus());
  if (result != cudaSuccess)
    throw std::runtime_error(std::string("cannot use the GPU: ") + cudaGetErrorString(result));
  return {};
}

}  // namespace

int count_gpus() {
  const int count = gw::gpu_count();
  // Its error says what is missing. Where there is a GPU, it would take memory of the first in every process.
  if (count == 0) static_cast<void>(gw::Cuda());
  return std::max(count, 1);
}

void run_on_gpu(const Job& job, gw::AnyBackend& world) {
  const gw::Cuda gpu = choose_gpu(world.local_rank());
  if (job.settings().backend != "nccl") return work_on_gpu(job, world, gpu);
  gw::Nccl nccl{world, gpu};
  work_on_gpu(job, nccl, gpu);
}

void run_on_gpu(const Job& job, const gw::Launcher& launcher) {
  const gw::Cuda gpu = choose_gpu(launcher.local_rank);
  gw::Nccl nccl{gpu};
  const OutputLock lock = job.join(nccl);
  work_on_gpu(job, nccl, gpu);
}

}  // namespace train
