#pragma once

// The host's selection by magnitude.

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <span>

#include "gradwire/core/range.hpp"
#include "gradwire/device/host_map.hpp"
#include "gradwire/device/selection.hpp"

namespace gradwire::detail {

/// Selected values with their indices, in rising order of index. The spans are the room there is.
struct Selection {
  std::span<std::uint32_t> indices;
  std::span<float> values;
  std::size_t count = 0;
};

struct CollectKernel {
  using Result = std::size_t;

  /// Comparisons are gathered into one word, which costs one unpredictable branch for this many values.
  static constexpr std::size_t stride = 64;

  template <class Set>
  GRADWIRE_HOST_INLINE static std::size_t run(const float* values, Range range, std::uint32_t least,
                                              std::uint32_t* indices, float* kept) {
    using V = Pack<float, Set>;
    std::size_t count = 0;
    std::size_t i = range.begin;
    for (; i + stride <= range.end; i += stride) {
      std::uint64_t hits = 0;
      GRADWIRE_UNROLL
      for (std::size_t lane = 0; lane < stride; lane += V::lanes) {
        prefetch_ahead(values + i + lane);
        hits |= std::uint64_t{Set::lane_bits((to_bits(abs(load<V>(values + i + lane))) >= least).raw)}
                << lane;
      }
      for (; hits != 0; hits &= hits - 1) {
        const std::size_t index = i + static_cast<std::size_t>(std::countr_zero(hits));
        indices[count] = static_cast<std::uint32_t>(index);
        kept[count++] = values[index];
      }
    }
    for (; i < range.end; ++i) {
      if (key_of(values[i]) < least) continue;
      indices[count] = static_cast<std::uint32_t>(i);
      kept[count++] = values[i];
    }
    return count;
  }
};

/// Appends the values in `range` whose key is at least `least`. There must be room for all of the range.
inline void collect(Isa isa, std::span<const float> values, Range range, std::uint32_t least,
                    Selection& into) {
  into.count += run_kernel<CollectKernel>(isa, values.data(), range, least, into.indices.data() + into.count,
                                          into.values.data() + into.count);
}

/// Radix select: each round fixes the next digit of the key from a histogram. Linear on any input.
inline Cutoff find_cutoff(std::span<const float> values, std::size_t k) {
  constexpr unsigned digit_bits = 11;
  constexpr std::uint32_t digits = 1U << digit_bits;
  Cutoff cutoff{0, static_cast<std::uint32_t>(k)};
  for (const unsigned shift : {2 * digit_bits, digit_bits, 0U}) {
    std::array<std::uint32_t, digits> histogram{};
    for (const float value : values) {
      const std::uint32_t digit = (key_of(value) - cutoff.key) >> shift;
      if (digit < digits && key_of(value) >= cutoff.key) ++histogram[digit];
    }
    std::uint32_t digit = digits - 1;
    for (; histogram[digit] < cutoff.ties; --digit) cutoff.ties -= histogram[digit];
    cutoff.key += digit << shift;
  }
  return cutoff;
}

/// Shrinks a selection to its k largest, ties to the lower index, and returns the least key among them.
inline std::uint32_t keep_largest(Selection& selection, std::size_t k) {
  auto [least, ties] = find_cutoff(selection.values.first(selection.count), k);
  std::size_t kept = 0;
  for (std::size_t i = 0; i < selection.count; ++i) {
    const std::uint32_t key = key_of(selection.values[i]);
    const bool tie = key == least && ties > 0;
    selection.indices[kept] = selection.indices[i];
    selection.values[kept] = selection.values[i];
    ties -= static_cast<std::uint32_t>(tie);
    kept += static_cast<std::size_t>(tie || key > least);
  }
  selection.count = kept;
  return least;
}

/// Exact top-k in one streaming pass. A sample suggests a key that slightly more than k values reach; the
/// pass collects those, and a radix select among them finds the k. The sample decides only the speed.
class TopSelector {
 public:
  TopSelector(std::size_t count, std::size_t k) : count_(count), k_(k) {}

  /// The room that `select` needs for its candidates.
  [[nodiscard]] std::size_t room() const { return std::min(count_, 2 * k_ + 2 * chunk_length); }

  /// Leaves the k largest in `candidates`, and returns the least key among them.
  std::uint32_t select(Isa isa, std::span<const float> values, Selection& candidates) const {
    for (std::uint32_t least : {estimate(values, candidates.values), 0U}) {
      candidates.count = 0;
      scan(isa, values, {0, count_}, least, candidates);
      if (candidates.count >= k_) break;
    }
    return keep_largest(candidates, k_);
  }

  /// Appends the values in `range` that reach the key `least`. When the room fills up, the k largest so far
  /// stay and `least` rises above them, which keeps ties with the lower index and the time linear.
  void scan(Isa isa, std::span<const float> values, Range range, std::uint32_t& least,
            Selection& candidates) const {
    for (std::size_t i = 0; i * chunk_length < range.size(); ++i) {
      const Range chunk = range.chunk(i, chunk_length);
      if (candidates.count + chunk.size() > room()) least = keep_largest(candidates, k_) + 1;
      collect(isa, values, chunk, least, candidates);
    }
  }

 private:
  static constexpr std::size_t chunk_length = 8192;

  [[nodiscard]] std::uint32_t estimate(std::span<const float> values, std::span<float> room) const {
    const std::size_t samples = std::min(count_ / 128, 2 * chunk_length);
    if (samples < 16) return 0;
    const std::size_t stretch = count_ / samples;
    for (std::size_t i = 0; i < samples; ++i) room[i] = values[sample_place(i, stretch)];
    const std::size_t rank = sample_rank(k_, samples, count_);
    return rank > samples ? 0 : find_cutoff(room.first(samples), rank).key;
  }

  std::size_t count_;
  std::size_t k_;
};

}  // namespace gradwire::detail
