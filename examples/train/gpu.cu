#include <gradwire/cuda.cuh>
#include <gradwire/device/cuda/cublas.cuh>

#include "../common/gpu.hpp"
#include "cudnn_engine.cuh"
#include "worker_on.hpp"

void train::work_on_gpu(const Job& job, gradwire::AnyBackend& world, const gradwire::Cuda& gpu) {
  const auto& images = dynamic_cast<const ImageJob&>(job);
  CudnnEngine engine(gpu);
  WorkerOn<gradwire::Cuda> worker(images, world, engine);
  images.run(worker);
}
