#pragma once

// What products with thin factors have in common on all devices.

#include <cstddef>
#include <cstdint>

#include "gradwire/core/random.hpp"
#include "gradwire/core/range.hpp"

namespace gradwire {

/// A matrix of `rows` by `columns`, row after row, and two factors of `rank` vectors each. A left vector has
/// an element per row, and the next starts `stride` floats later. A right one has an element per column.
struct Factored {
  float* matrix;
  float* left;
  float* right;
  std::size_t rows, columns, rank, stride;
  std::size_t pitch = columns;  ///< From one row to the next, and from one right vector to the next.

  /// Loops take so many vectors at once. Past the last, they take that one again.
  static constexpr std::size_t width = 4;

  [[nodiscard]] GRADWIRE_INLINE float* row(std::size_t i) const { return matrix + i * pitch; }
  [[nodiscard]] GRADWIRE_INLINE float* left_vector(std::size_t j) const {
    return left + (j < rank ? j : rank - 1) * stride;
  }
  [[nodiscard]] GRADWIRE_INLINE float* right_vector(std::size_t j) const {
    return right + (j < rank ? j : rank - 1) * pitch;
  }

  [[nodiscard]] Factored only_rows(detail::Range part) const {
    return {row(part.begin), left + part.begin, right, part.size(), columns, rank, stride, pitch};
  }
  [[nodiscard]] Factored only_columns(detail::Range part) const {
    return {matrix + part.begin, left, right + part.begin, rows, part.size(), rank, stride, pitch};
  }
};

namespace detail {

/// Gram-Schmidt, twice over and with sums in double. A vector that is zero, or lies in the span of those
/// before it, is drawn afresh, alike on every rank. A `Team` deals out the elements, and sums over its
/// members.
template <class Team>
struct Orthonormalize {
  float* vectors;
  std::size_t count;
  std::size_t length;  ///< Above `count`.

  GRADWIRE_INLINE void operator()() const {
    for (std::size_t j = 0; j < count; ++j) {
      for (unsigned attempt = 0; attempt < 8 && !make_orthonormal(j); ++attempt) {
        const std::uint64_t key = derive(length, j, attempt);
        for (std::size_t i = Team::first(); i < length; i += Team::size)
          vector(j)[i] = to_float(static_cast<std::uint32_t>(mix64(key + i) >> 40U)) * 0x1p-23f - 1;
      }
    }
  }

 private:
  [[nodiscard]] GRADWIRE_INLINE float* vector(std::size_t j) const { return vectors + j * length; }

  [[nodiscard]] GRADWIRE_INLINE double dot(const float* a, const float* b) const {
    double sum = 0;
    for (std::size_t i = Team::first(); i < length; i += Team::size) sum += double{a[i]} * double{b[i]};
    return Team::sum(sum);
  }

  [[nodiscard]] GRADWIRE_INLINE bool normalize(float* v, double least) const {
    const double norm = sqrt(dot(v, v));
    if (!is_finite(norm) || norm <= least) return false;
    const double inverse = 1 / norm;
    for (std::size_t i = Team::first(); i < length; i += Team::size)
      v[i] = static_cast<float>(double{v[i]} * inverse);
    return true;
  }

  [[nodiscard]] GRADWIRE_INLINE bool make_orthonormal(std::size_t j) const {
    float* const v = vector(j);
    if (!normalize(v, 0)) return false;
    for (std::size_t k = 0; k < 2 * j; ++k) {
      const float* const earlier = vector(k % j);
      const auto along = static_cast<float>(dot(v, earlier));
      for (std::size_t i = Team::first(); i < length; i += Team::size) v[i] -= along * earlier[i];
    }
    return normalize(v, 1e-6);
  }
};

}  // namespace detail
}  // namespace gradwire
