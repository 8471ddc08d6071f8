#pragma once

// Kernels that stand in for cudaMemcpyAsync and cudaMemsetAsync, since those cannot share a launch.

#include <cstddef>
#include <cstdint>

#include "gradwire/core/math.hpp"
#include "gradwire/device/cuda/runtime.cuh"

namespace gradwire::detail {

/// Copies bytes in the widest words that their addresses allow.
struct CopyKernel {
  const std::byte* from;
  std::byte* to;
  std::size_t bytes;

  __device__ void operator()(Grid grid) const {
    const std::uintptr_t both = reinterpret_cast<std::uintptr_t>(from) | reinterpret_cast<std::uintptr_t>(to);
    std::size_t done = 0;
    if (both % sizeof(uint4) == 0) done = copy<uint4>(grid, done);
    if (both % sizeof(std::uint32_t) == 0) done = copy<std::uint32_t>(grid, done);
    if (both % sizeof(std::uint16_t) == 0) done = copy<std::uint16_t>(grid, done);
    copy<std::byte>(grid, done);
  }

  /// Returns where the last whole word ends.
  template <class Word>
  __device__ std::size_t copy(Grid grid, std::size_t first) const {  // NOLINT(modernize-use-nodiscard)
    for (std::size_t i = first / sizeof(Word) + grid.thread(); i < bytes / sizeof(Word); i += grid.threads())
      reinterpret_cast<Word*>(to)[i] = reinterpret_cast<const Word*>(from)[i];
    return bytes - bytes % sizeof(Word);
  }
};

struct FillKernel {
  std::byte* to;
  std::size_t bytes;
  std::byte value;

  __device__ void operator()(Grid grid) const {
    const std::size_t head = min(bytes, (0 - reinterpret_cast<std::uintptr_t>(to)) % sizeof(uint4));
    const std::size_t words = (bytes - head) / sizeof(uint4), tail = head + words * sizeof(uint4);
    const std::uint32_t four = static_cast<std::uint32_t>(value) * 0x0101'0101U;
    for (std::size_t i = grid.thread(); i < words; i += grid.threads())
      reinterpret_cast<uint4*>(to + head)[i] = uint4{four, four, four, four};
    if (grid.thread() < head) to[grid.thread()] = value;
    if (tail + grid.thread() < bytes) to[tail + grid.thread()] = value;
  }
};

}  // namespace gradwire::detail
