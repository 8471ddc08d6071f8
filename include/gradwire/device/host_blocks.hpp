#pragma once

// The host's loops over blocks of fixed-width codes.

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "gradwire/core/random.hpp"
#include "gradwire/device/block_layout.hpp"
#include "gradwire/device/host_map.hpp"
#include "gradwire/device/read_ahead.hpp"

namespace gradwire::detail {

/// A block as a format's `fit` sees it on the host.
template <class V>
struct PackedBlock {
  const float* values;
  float largest;
  std::uint32_t count;

  template <class Term>
  [[nodiscard]] GRADWIRE_HOST_INLINE std::uint32_t sum(const Term& term) const {
    Bits<V> terms;
    for (std::size_t i = 0; i < block_length; i += V::lanes) terms += term(load<V>(values + i));
    std::uint32_t total = 0;
    for (std::size_t lane = 0; lane < V::lanes; ++lane) total += terms.raw[lane];
    return total;
  }
};

template <BlockFormat F>
struct EncodeKernel {
  using Result = bool;
  using Layout = BlockLayout<F>;

  /// Encodes `factor` times the values, and stops with false at a block in which one of those is not finite.
  /// `values` and `words` start at block `blocks.begin`; `scales` starts at block 0. Of a padded block,
  /// `live` values count.
  template <class Set>
  GRADWIRE_HOST_INLINE static bool run(Range blocks, std::size_t live, std::uint64_t seed, float factor,
                                       const float* values, std::uint32_t* words, std::uint32_t* scales) {
    using V = Pack<float, Set>;
    using U = Bits<V>;
    // A block's scale is found while the block before it is coded, which hides the latency of that.
    std::array<std::array<float, block_length>, 2> weighed;
    float most = blocks.empty() ? 0 : weigh<V>(values, factor, weighed[blocks.begin % 2].data());
    for (std::size_t block = blocks.begin; block < blocks.end; ++block, words += Layout::block_words) {
      if (to_bits(most) >= infinity_bits) return false;
      const float* const own = weighed[block % 2].data();
      const float scale = scale_of<V>(own, most, live);
      if constexpr (Layout::scaled) scales[block] = to_bits(scale);
      values += block_length;
      if (block + 1 < blocks.end) most = weigh<V>(values, factor, weighed[(block + 1) % 2].data());
      const U counters = lane_indices<U>() + static_cast<std::uint32_t>(mix64(seed + block));
      for (std::size_t word = 0; word < Layout::block_words; word += V::lanes) {
        const std::size_t first =
            word / Layout::group_words * Layout::group_length + word % Layout::group_words;
        U packed;
        GRADWIRE_UNROLL
        for (unsigned slot = 0; slot < Layout::codes_per_word; ++slot) {
          const std::size_t at = first + slot * Layout::group_words;
          if (slot % 2 == 0) prefetch_ahead(values + at);
          packed |= F::code(load<V>(own + at), scale, draw(counters + at)) << (slot * F::bits);
        }
        store(packed, words + word);
      }
    }
    return true;
  }

 private:
  template <class V>
  GRADWIRE_HOST_INLINE static float scale_of([[maybe_unused]] const float* values,
                                             [[maybe_unused]] float most, [[maybe_unused]] std::size_t live) {
    if constexpr (Layout::fitted) {
      return F::fit(PackedBlock<V>{values, most, static_cast<std::uint32_t>(live)});
    } else if constexpr (Layout::scaled) {
      return F::scale(most);
    } else {
      return 1;
    }
  }

  /// Returns the largest magnitude. Magnitudes order as their bits do, and integer maxima have the shorter
  /// latency.
  template <class V>
  GRADWIRE_HOST_INLINE static float weigh(const float* values, float factor, float* weighed) {
    Bits<V> most;
    GRADWIRE_UNROLL
    for (std::size_t i = 0; i < block_length; i += V::lanes) {
      const V x = factor * load<V>(values + i);
      store(x, weighed + i);
      most = max(most, to_bits(abs(x)));
    }
    std::uint32_t bits = 0;
    for (std::size_t lane = 0; lane < V::lanes; ++lane) bits = max(bits, most.raw[lane]);
    return from_bits(bits);
  }
};

/// It `Adds` the values times a factor to an array, or else overwrites that with them.
template <BlockFormat F, bool Adds>
struct DecodeKernel {
  using Result = void;
  using Layout = BlockLayout<F>;

  template <class Set>
  GRADWIRE_HOST_INLINE static void run(Range blocks, [[maybe_unused]] float factor,
                                       const std::uint32_t* words, const std::uint32_t* scales, float* sums,
                                       ReadAhead* ahead) {
    using V = Pack<float, Set>;
    using U = Bits<V>;
    for (std::size_t block = blocks.begin; block < blocks.end; ++block) {
      ahead->fetch_some();
      const float scale = Layout::scaled ? from_bits(scales[block]) : 1.0f;
      for (std::size_t word = 0; word < Layout::block_words; word += V::lanes) {
        const std::size_t first =
            word / Layout::group_words * Layout::group_length + word % Layout::group_words;
        prefetch_ahead(words + word);
        const U packed = load<U>(words + word);
        GRADWIRE_UNROLL
        for (unsigned slot = 0; slot < Layout::codes_per_word; ++slot) {
          float* at = sums + first + slot * Layout::group_words;
          const U code = (packed >> (slot * F::bits)) & ((1U << F::bits) - 1);
          if constexpr (Adds) {
            prefetch_ahead(at);
            store(load<V>(at) + factor * F::value(code, scale), at);
          } else {
            store(F::value(code, scale), at);
          }
        }
      }
      words += Layout::block_words;
      sums += block_length;
    }
  }
};

template <BlockFormat F>
bool encode_blocks(Isa isa, std::span<const float> values, float factor, std::span<std::uint32_t> message,
                   std::uint64_t seed) {
  using Layout = BlockLayout<F>;
  const std::size_t whole = values.size() / block_length;
  const auto words = message.first(Layout::code_words(values.size()));
  std::uint32_t* scales = message.data() + words.size();
  if (!run_kernel<EncodeKernel<F>>(isa, Range{0, whole}, block_length, seed, factor, values.data(),
                                   words.data(), scales))
    return false;
  if (values.size() % block_length == 0) return true;
  PaddedTail<const float, block_length> last_values(values.subspan(whole * block_length));
  PaddedTail<std::uint32_t, Layout::block_words> last_words(words.subspan(whole * Layout::block_words));
  return run_kernel<EncodeKernel<F>>(isa, Range{whole, whole + 1}, values.size() % block_length, seed, factor,
                                     last_values.data(), last_words.data(), scales);
}

template <BlockFormat F, bool Adds>
void decode_blocks(Isa isa, std::span<const std::uint32_t> message, float factor, std::span<float> sums,
                   ReadAhead& ahead) {
  using Layout = BlockLayout<F>;
  const std::size_t whole = sums.size() / block_length;
  const auto words = message.first(Layout::code_words(sums.size()));
  const std::uint32_t* scales = message.data() + words.size();
  run_kernel<DecodeKernel<F, Adds>>(isa, Range{0, whole}, factor, words.data(), scales, sums.data(), &ahead);
  if (sums.size() % block_length == 0) return;
  PaddedTail<const std::uint32_t, Layout::block_words> last_words(words.subspan(whole * Layout::block_words));
  PaddedTail<float, block_length> last_sums(sums.subspan(whole * block_length));
  run_kernel<DecodeKernel<F, Adds>>(isa, Range{whole, whole + 1}, factor, last_words.data(), scales,
                                    last_sums.data(), &ahead);
}

}  // namespace gradwire::detail
