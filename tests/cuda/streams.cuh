#pragma once

#include <future>
#include <gradwire/nccl.cuh>

#include "emulator/emulator.hpp"
#include "support/gpu_model.cuh"

namespace test {

/// Holds up all that is queued on a stream after it, for as long as it lives.
class Gate {
 public:
  explicit Gate(const gw::Cuda& gpu) {
    succeed(emulator::enqueue(gpu.stream(), [opened = open_.get_future().share()] { opened.wait(); }));
  }
  Gate(const Gate&) = delete;
  Gate& operator=(const Gate&) = delete;
  ~Gate() { open_.set_value(); }

 private:
  std::promise<void> open_;
};

inline void on_nccl(int ranks, const gw::BackendOptions& options,
                    const std::function<void(gw::Nccl&, gw::Cuda&)>& body) {
  const auto rank = [&](gw::Threads& world) {
    Gpu gpu(world.rank());
    gw::Nccl nccl{world, gpu.cuda};
    body(nccl, gpu.cuda);
  };
  gw::run_threads(ranks, rank, options);
}

}  // namespace test
