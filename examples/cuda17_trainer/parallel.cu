#include <gradwire/nccl.cuh>
#include <span>

#include "parallel.hpp"

namespace gw = gradwire;

struct Parallel::Parts {
  Parts(ncclComm_t comm, gw::Parameters<float, gw::Cuda>& params)
      : world(comm, params.device()), sync(world, params) {}

  gw::Nccl world;
  gw::GradientSync<gw::Nccl, gw::Fp16, float, gw::Cuda> sync;
};

Parallel::Parallel(ncclComm_t comm, cudaStream_t stream, float* weights, float* gradient, std::size_t count) {
  gw::Parameters<float, gw::Cuda> params{gw::Cuda{stream}};
  params.add("weights", std::span(weights, count), std::span(gradient, count));
  parts_ = std::make_unique<Parts>(comm, params);
}

Parallel::~Parallel() = default;

bool Parallel::average() { return parts_->sync.average().applied; }
