#include <gradwire/cuda.cuh>
#include <gradwire/device/cuda/cublas.cuh>

#include "../common/gpu.hpp"
#include "job.hpp"

// Both use the GPU's default stream.
void train::work_on_gpu(const Job& job, gradwire::AnyBackend& world, const gradwire::Cuda& gpu) {
  const torch::Device place(torch::kCUDA, static_cast<torch::DeviceIndex>(gpu.ordinal()));
  dynamic_cast<const lm::Job&>(job).work(world, gpu, place);
}
