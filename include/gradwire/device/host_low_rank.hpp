#pragma once

// The host's products with thin factors. Each reads the matrix once for every four vectors.

#include <algorithm>
#include <array>
#include <cstddef>

#include "gradwire/device/low_rank.hpp"
#include "gradwire/device/pack_memory.hpp"

namespace gradwire::detail {

struct OneThread {
  static constexpr std::size_t size = 1;
  GRADWIRE_INLINE static std::size_t first() { return 0; }
  GRADWIRE_INLINE static double sum(double x) { return x; }
};

/// One row of a matrix with four vectors of the right factor, and their elements of the left one, which are 0
/// past the last vector.
struct RowStep {
  std::size_t i, first;  ///< The numbers of the row and of the first vector.
  float* row;
  std::array<float*, Factored::width> right{};
  std::array<float, Factored::width> left{};
  std::size_t live;

  GRADWIRE_HOST_INLINE RowStep(const Factored& m, std::size_t row_number, std::size_t first_vector)
      : i(row_number), first(first_vector), row(m.row(i)), live(std::min(Factored::width, m.rank - first)) {
    GRADWIRE_UNROLL
    for (std::size_t j = 0; j < Factored::width; ++j) {
      right[j] = m.right_vector(first + j);
      left[j] = j < live ? m.left_vector(first + j)[i] : 0;
    }
  }
};

/// Calls `Product::step<V>` for each row and each four vectors, with the number of columns that fill packs.
template <class Product>
struct RowKernel {
  using Result = void;

  template <class Set>
  GRADWIRE_HOST_INLINE static void run(Factored m) {
    using V = Pack<float, Set>;
    for (std::size_t i = 0; i < m.rows; ++i) {
      for (std::size_t first = 0; first < m.rank; first += Factored::width)
        Product::template step<V>(m, RowStep(m, i, first), m.columns / V::lanes * V::lanes);
    }
  }
};

/// left = matrix right.
struct FindLeft {
  template <class V>
  GRADWIRE_HOST_INLINE static void step(const Factored& m, const RowStep& at, std::size_t whole) {
    std::array<V, Factored::width> sums;
    for (std::size_t c = 0; c < whole; c += V::lanes) {
      const V x = load<V>(at.row + c);
      GRADWIRE_UNROLL
      for (std::size_t j = 0; j < Factored::width; ++j) sums[j] += x * load<V>(at.right[j] + c);
    }
    GRADWIRE_UNROLL
    for (std::size_t j = 0; j < Factored::width; ++j) {
      float sum = 0;
      for (std::size_t lane = 0; lane < V::lanes; ++lane) sum += sums[j].raw[lane];
      for (std::size_t c = whole; c < m.columns; ++c) sum += at.row[c] * at.right[j][c];
      m.left_vector(at.first + j)[at.i] = sum;
    }
  }
};

/// right += transposed matrix times left.
struct AddToRight {
  template <class V>
  GRADWIRE_HOST_INLINE static void step(const Factored& m, const RowStep& at, std::size_t whole) {
    for (std::size_t c = 0; c < whole; c += V::lanes) {
      prefetch_ahead(at.row + c);
      const V x = load<V>(at.row + c);
      GRADWIRE_UNROLL
      for (std::size_t j = 0; j < Factored::width; ++j) {
        if (j < at.live) store(load<V>(at.right[j] + c) + at.left[j] * x, at.right[j] + c);
      }
    }
    for (std::size_t c = whole; c < m.columns; ++c) {
      for (std::size_t j = 0; j < at.live; ++j) at.right[j][c] += at.left[j] * at.row[c];
    }
  }
};

/// matrix = left times transposed right.
struct Expand {
  template <class V>
  GRADWIRE_HOST_INLINE static void step(const Factored& m, const RowStep& at, std::size_t whole) {
    for (std::size_t c = 0; c < whole; c += V::lanes) {
      prefetch_ahead(at.row + c);
      V sum = at.first == 0 ? V(0) : load<V>(at.row + c);
      GRADWIRE_UNROLL
      for (std::size_t j = 0; j < Factored::width; ++j) sum += at.left[j] * load<V>(at.right[j] + c);
      store(sum, at.row + c);
    }
    for (std::size_t c = whole; c < m.columns; ++c) {
      if (at.first == 0) at.row[c] = 0;
      for (std::size_t j = 0; j < at.live; ++j) at.row[c] += at.left[j] * at.right[j][c];
    }
  }
};

}  // namespace gradwire::detail
