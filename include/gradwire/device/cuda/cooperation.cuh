#pragma once

// What the threads of a warp or a block compute together. All of them call, and the order of the terms is
// fixed.

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "gradwire/core/math.hpp"
#include "gradwire/device/cuda/runtime.cuh"

namespace gradwire::detail {

inline constexpr unsigned all_lanes = 0xffff'ffff;

/// The largest `x` among each `Team` neighbouring lanes.
template <unsigned Team>
__device__ std::uint32_t team_max(std::uint32_t x) {
  GRADWIRE_UNROLL
  for (unsigned distance = 1; distance < Team; distance *= 2)
    x = max(x, __shfl_xor_sync(all_lanes, x, static_cast<int>(distance)));
  return x;
}

template <unsigned Team>
__device__ std::uint32_t team_sum(std::uint32_t x) {
  GRADWIRE_UNROLL
  for (unsigned distance = 1; distance < Team; distance *= 2)
    x += __shfl_xor_sync(all_lanes, x, static_cast<int>(distance));
  return x;
}

template <class T>
struct Sums {
  T through;  ///< Of the threads up to this one, and this one.
  T total;
};

template <class T>
  requires std::is_arithmetic_v<T>
__device__ Sums<T> block_sums(T x) {
  constexpr unsigned warps = block_threads / warp_threads;
  __shared__ T warp_totals[warps];  // NOLINT(*-c-arrays)
  const unsigned lane = threadIdx.x % warp_threads;
  GRADWIRE_UNROLL
  for (unsigned distance = 1; distance < warp_threads; distance *= 2) {
    const T earlier = __shfl_up_sync(all_lanes, x, distance);
    if (lane >= distance) x += earlier;
  }
  if (lane == warp_threads - 1) warp_totals[threadIdx.x / warp_threads] = x;
  __syncthreads();
  Sums<T> sums{x, 0};
  GRADWIRE_UNROLL
  for (unsigned warp = 0; warp < warps; ++warp) {
    if (warp < threadIdx.x / warp_threads) sums.through += warp_totals[warp];
    sums.total += warp_totals[warp];
  }
  __syncthreads();  // The next call writes the totals again.
  return sums;
}

}  // namespace gradwire::detail
