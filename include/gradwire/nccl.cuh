#pragma once

// The door to NCCL: include this in a file that nvcc compiles, and link with NCCL.

#include <nccl.h>

#include <memory>

#include "gradwire/comm/transport/nccl/accelerator.cuh"
#include "gradwire/comm/transport/nccl/adopted.cuh"
#include "gradwire/comm/transport/tcp/link.hpp"
#include "gradwire/cuda.cuh"

namespace gradwire {

/// Ranks with a GPU each, whose data NCCL moves. Calls on the GPU's memory are queued on its stream, and
/// `wait` waits for them. Calls on host memory, and all that ranks must agree on, travel beside NCCL.
///
/// All ranks construct it together. One thread at a time uses it, and all that is made from it.
class Nccl : public AnyBackend {
 public:
  /// The ranks of a host backend, with its options. `world` must outlive it.
  Nccl(AnyBackend& world, const Cuda& gpu) : AnyBackend(world.channel().open("Nccl", 0, 0)) { start(gpu); }

  /// The processes of torchrun, srun, or RANK and WORLD_SIZE, which meet over TCP. Without a launcher, it is
  /// one rank. Beyond loopback it needs a run id or GRADWIRE_TOKEN. To meet over TLS, make it from a `Tcp`.
  explicit Nccl(const Cuda& gpu, const BackendOptions& options = {})
      : AnyBackend(detail::tcp_world(detail::meeting_point_with_token(), detail::WaitPolicy(options))) {
    start(gpu);
  }

  /// The ranks of `comm`, which stays the caller's: it works on a duplicate. With no other way to reach them,
  /// ranks agree through NCCL too, so every call waits for the stream.
  Nccl(ncclComm_t comm, const Cuda& gpu, const BackendOptions& options = {})
      : Nccl(detail::duplicate(comm, gpu, detail::WaitPolicy(options)), gpu, detail::WaitPolicy(options)) {}

 private:
  Nccl(const std::shared_ptr<detail::Communicator>& nccl, const Cuda& gpu,
       const detail::WaitPolicy& wait_policy)
      : AnyBackend(detail::Channel::of_world(std::make_shared<detail::HostOverNcclLink>(nccl, gpu),
                                             std::make_unique<detail::Route>(), wait_policy)) {
    channel().attach(std::make_unique<detail::NcclAccelerator>(gpu, nccl));
  }

  GRADWIRE_COLD void start(const Cuda& gpu) {
    channel().attach(detail::NcclAccelerator::start(gpu, channel()));
  }
};

}  // namespace gradwire
