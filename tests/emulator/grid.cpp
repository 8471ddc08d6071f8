// Runs a kernel's own source, block by block.

#include <array>

#include "emulator.hpp"

namespace {

/// Shuffles take turns in two sets of slots, so one meeting each is enough.
struct Lanes {
  std::array<std::array<std::uint64_t, 2>, emulator::block_threads> slots{};
  std::array<unsigned, emulator::block_threads> turns{};
};

Lanes lanes;

}  // namespace

/// Blocks run from the last to the first, which a kernel that counts on their order does not survive.
cudaError_t emulator::launch(const cudaLaunchConfig_t& config, std::function<void()> kernel) {
  if (config.gridDim.x == 0 || config.blockDim.x != block_threads) return cudaErrorInvalidValue;
  ++counts().launches;
  if (DryRun::active() && config.gridDim.x > 1) return enqueue(config.stream, [] {});
  return enqueue_with_access(config.stream, [blocks = config.gridDim.x, kernel = std::move(kernel)] {
    for (unsigned block = blocks; block-- > 0;) {
      run_block([&](unsigned thread) {
        threadIdx = thread, blockIdx = block, gridDim = blocks;
        kernel();
      });
    }
  });
}

std::uint64_t emulator::shuffle(std::uint64_t own, unsigned from_lane) {
  const unsigned thread = threadIdx.x, turn = lanes.turns[thread]++ % 2;
  lanes.slots[thread][turn] = own;
  meet_warp(thread / 32);
  return lanes.slots[thread / 32 * 32 + from_lane][turn];
}

void __syncthreads() { emulator::meet_block(); }
