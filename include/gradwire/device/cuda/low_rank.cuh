#pragma once

// The GPU's products with thin factors. Neighbouring threads take neighbouring columns, and no sum is atomic.

#include <cstddef>

#include "gradwire/device/cuda/cooperation.cuh"
#include "gradwire/device/low_rank.hpp"

namespace gradwire::detail {

struct OneBlock {
  static constexpr std::size_t size = block_threads;
  __device__ static std::size_t first() { return threadIdx.x; }
  __device__ static double sum(double x) { return block_sums(x).total; }
};

struct OrthonormalizeKernel {
  Orthonormalize<OneBlock> job;

  __device__ void operator()(Grid /*grid*/) const { job(); }
};

/// left = matrix right, with a block for each row.
struct FindLeftKernel {
  Factored m;

  __device__ void operator()(Grid grid) const {
    for (std::size_t i = grid.block; i < m.rows; i += grid.blocks) {
      for (std::size_t first = 0; first < m.rank; first += Factored::width) {
        float sums[Factored::width] = {};  // NOLINT(*-c-arrays)
        for (std::size_t c = threadIdx.x; c < m.columns; c += block_threads) {
          GRADWIRE_UNROLL
          for (unsigned j = 0; j < Factored::width; ++j)
            sums[j] += m.row(i)[c] * m.right_vector(first + j)[c];
        }
        GRADWIRE_UNROLL
        for (unsigned j = 0; j < Factored::width; ++j) {
          const float sum = block_sums(sums[j]).total;
          if (threadIdx.x == 0) m.left_vector(first + j)[i] = sum;
        }
      }
    }
  }
};

/// A matrix has too few columns to fill a GPU, so each slab of rows gets a right factor of its own.
struct SlabProducts {
  Factored m;
  std::size_t slab_rows;
  float* partial;

  GRADWIRE_INLINE void operator()(std::size_t index) const {
    const std::size_t slab = index / m.columns;
    const std::size_t c = index % m.columns;
    for (std::size_t first = 0; first < m.rank; first += Factored::width) {
      float sums[Factored::width] = {};  // NOLINT(*-c-arrays)
      for (std::size_t i = slab * slab_rows; i < (slab + 1) * slab_rows && i < m.rows; ++i) {
        GRADWIRE_UNROLL
        for (unsigned j = 0; j < Factored::width; ++j) sums[j] += m.row(i)[c] * m.left_vector(first + j)[i];
      }
      GRADWIRE_UNROLL
      for (unsigned j = 0; j < Factored::width; ++j) {
        if (first + j < m.rank) partial[(slab * m.rank + first + j) * m.columns + c] = sums[j];
      }
    }
  }
};

struct SumSlabs {
  const float* partial;
  std::size_t slabs;
  std::size_t length;
  float* sums;

  GRADWIRE_INLINE void operator()(std::size_t index) const {
    float sum = 0;
    for (std::size_t slab = 0; slab < slabs; ++slab) sum += partial[slab * length + index];
    sums[index] = sum;
  }
};

struct ExpandElement {
  Factored m;

  GRADWIRE_INLINE void operator()(std::size_t index) const {
    const std::size_t i = index / m.columns;
    const std::size_t c = index % m.columns;
    float sum = 0;
    for (std::size_t j = 0; j < m.rank; ++j) sum += m.left_vector(j)[i] * m.right_vector(j)[c];
    m.matrix[index] = sum;
  }
};

}  // namespace gradwire::detail
