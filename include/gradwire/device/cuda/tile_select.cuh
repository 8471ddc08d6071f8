#pragma once

// The GPU's selection of the largest magnitudes in each of many short tiles.

#include <cstddef>
#include <cstdint>

#include "gradwire/device/cuda/cooperation.cuh"
#include "gradwire/device/selection.hpp"

namespace gradwire::detail {

/// A block takes a tile, which stays in its cache. It finds the cutoff bit by bit, and then writes what
/// reaches it.
struct TileSelectKernel {
  TileSelection job;

  __device__ void operator()(Grid grid) const {
    for (std::size_t tile = grid.block; tile < job.tiles(); tile += grid.blocks) {
      const std::uint32_t k = job.kept_in(tile);
      std::uint32_t cutoff = 0;
      for (std::uint32_t bit = 1U << 30U; bit > 0; bit >>= 1U) {
        if (count_from(tile, cutoff | bit) >= k) cutoff |= bit;
      }
      write(tile, Cutoff{cutoff, k - count_from(tile, cutoff + 1)});
    }
  }

  /// The values of a tile that reach a key.
  [[nodiscard]] __device__ std::uint32_t count_from(std::size_t tile, std::uint32_t key) const {
    std::uint32_t count = 0;
    for (std::size_t i = threadIdx.x; i < job.length_of(tile); i += block_threads)
      count += key_of(job.values[tile * job.tile_length + i]) >= key ? 1U : 0U;
    return block_sums(count).total;
  }

  __device__ void write(std::size_t tile, Cutoff cutoff) const {
    // Those above the cutoff are counted in the lower half of a word, and the ties in the upper.
    std::uint64_t earlier = 0;
    for (std::size_t first = 0; first < job.length_of(tile); first += block_threads) {
      const std::size_t index = tile * job.tile_length + first + threadIdx.x;
      const bool exists = first + threadIdx.x < job.length_of(tile);
      const float value = exists ? job.values[index] : 0;
      const bool above = key_of(value) > cutoff.key, tie = exists && key_of(value) == cutoff.key;
      const Sums<std::uint64_t> sums =
          block_sums(std::uint64_t{above ? 1U : 0U} | std::uint64_t{tie ? 1U : 0U} << 32U);
      const std::uint64_t through = earlier + sums.through;
      const auto ties = static_cast<std::uint32_t>(through >> 32U);
      earlier += sums.total;
      if (!above && (!tie || ties > cutoff.ties)) continue;
      const std::size_t place =
          tile * job.k + static_cast<std::uint32_t>(through) + min(ties, cutoff.ties) - 1;
      job.indices[place] = static_cast<std::uint32_t>(index);
      job.kept[place] = value;
    }
  }
};

}  // namespace gradwire::detail
