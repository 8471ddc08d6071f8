#pragma once

// The GPU's kernels over blocks of fixed-width codes.

#include <cstddef>
#include <cstdint>

#include "gradwire/device/block_layout.hpp"
#include "gradwire/device/cuda/cooperation.cuh"
#include "gradwire/device/cuda/fragment.cuh"
#include "gradwire/device/selection.hpp"

namespace gradwire::detail {

/// A thread has four neighbouring words of a message, and the values whose codes go there. In the layout of
/// `BlockLayout` those are runs of four, so both sides move in 128-bit words and no code changes threads.
template <BlockFormat F>
struct Quad {
  using Layout = BlockLayout<F>;
  static constexpr unsigned width = 4;
  /// The threads that share a block, and so a scale.
  static constexpr unsigned team = Layout::block_words / width;
  using Words = Fragment<std::uint32_t, 1, width>;
  using Values = Fragment<float, Layout::codes_per_word, width, Layout::group_words>;

  /// Those of whole thread blocks, so that all lanes of a warp take part in each shuffle.
  GRADWIRE_INLINE static std::size_t tiles(std::size_t count) {
    return ceil_div(Layout::code_words(count) / width, block_threads);
  }

  __device__ explicit Quad(std::size_t tile)
      : word((tile * block_threads + threadIdx.x) * width),
        first(word / Layout::group_words * Layout::group_length + word % Layout::group_words),
        block(word / Layout::block_words) {}

  std::size_t word;
  std::size_t first;  ///< Of its values.
  std::size_t block;
};

/// A block as a format's `fit` sees it on a GPU. All threads of the team get the same sums.
template <class Q>
struct TeamBlock {
  const typename Q::Values& own;
  float largest;
  std::uint32_t count;

  template <class Term>
  [[nodiscard]] __device__ std::uint32_t sum(const Term& term) const {
    std::uint32_t terms = 0;
    GRADWIRE_UNROLL
    for (unsigned i = 0; i < Q::Values::length; ++i) terms += term(own[i]);
    return team_sum<Q::team>(terms);
  }
};

template <BlockFormat F>
struct EncodeBlocksKernel {
  const float* values;
  std::size_t count;
  std::uint32_t* message;
  std::uint64_t seed;

  __device__ void operator()(Grid grid) const {
    using Q = Quad<F>;
    const std::size_t code_words = Q::Layout::code_words(count);
    for (std::size_t tile = grid.block; tile < Q::tiles(count); tile += grid.blocks) {
      const Q quad(tile);
      const typename Q::Values own(values, quad.first, count);
      float scale = 1;
      if constexpr (Q::Layout::scaled) {
        scale = scale_of(own, quad.block);
        if (threadIdx.x % Q::team == 0 && quad.first < count)
          message[code_words + quad.block] = to_bits(scale);
      }
      const auto counter = static_cast<std::uint32_t>(mix64(seed + quad.block) + quad.first % block_length);
      typename Q::Words words;
      GRADWIRE_UNROLL
      for (unsigned i = 0; i < Q::Values::length; ++i) {
        words[i % Q::width] |= F::code(own[i], scale, draw(counter + Q::Values::offset(i)))
                               << (i / Q::width * F::bits);
      }
      words.store(message, quad.word, code_words);
    }
  }

  [[nodiscard]] __device__ float scale_of(const typename Quad<F>::Values& own,
                                          [[maybe_unused]] std::size_t block) const {
    using Q = Quad<F>;
    std::uint32_t key = 0;
    GRADWIRE_UNROLL
    for (unsigned i = 0; i < Q::Values::length; ++i) key = max(key, key_of(own[i]));
    const float largest = from_bits(team_max<Q::team>(key));
    if constexpr (Q::Layout::fitted) {
      const std::size_t live =
          block == (count - 1) / block_length ? count - block * block_length : block_length;
      return F::fit(TeamBlock<Q>{own, largest, static_cast<std::uint32_t>(live)});
    } else {
      return F::scale(largest);
    }
  }
};

template <BlockFormat F>
struct AddBlocksKernel {
  const std::uint32_t* message;
  float factor;
  float* sums;
  std::size_t count;
  bool overwrites;  ///< It takes the sums for zeros.

  __device__ void operator()(Grid grid) const {
    using Q = Quad<F>;
    const std::size_t code_words = Q::Layout::code_words(count);
    for (std::size_t tile = grid.block; tile < Q::tiles(count); tile += grid.blocks) {
      const Q quad(tile);
      if (quad.first >= count) continue;
      const typename Q::Words words(message, quad.word, code_words);
      const float scale = Q::Layout::scaled ? from_bits(message[code_words + quad.block]) : 1.0f;
      auto own = overwrites ? typename Q::Values() : typename Q::Values(sums, quad.first, count);
      GRADWIRE_UNROLL
      for (unsigned i = 0; i < Q::Values::length; ++i) {
        const std::uint32_t code = (words[i % Q::width] >> (i / Q::width * F::bits)) & ((1U << F::bits) - 1);
        own[i] += factor * F::value(code, scale);
      }
      own.store(sums, quad.first, count);
    }
  }
};

}  // namespace gradwire::detail
