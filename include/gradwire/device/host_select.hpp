#pragma once

// The host's selection by magnitude.

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <type_traits>

#include "gradwire/core/algorithms.hpp"
#include "gradwire/core/range.hpp"
#include "gradwire/device/flush_to_zero.hpp"
#include "gradwire/device/host_map.hpp"
#include "gradwire/device/selection.hpp"
#include "gradwire/device/tiles.hpp"

namespace gradwire::detail {

/// Selected values with their indices, in rising order of index. The spans are the room there is.
struct Selection {
  std::span<std::uint32_t> indices;
  std::span<float> values;
  std::size_t count = 0;
};

/// Collects the values that reach a key. If it `Writes`, it first makes them from a gradient and a residual.
template <bool Writes>
struct CollectKernel {
  using Result = std::size_t;
  using Values = std::conditional_t<Writes, float, const float>;

  /// Comparisons are gathered into one word.
  static constexpr std::size_t stride = 64;

  /// So many of a word's hits are written whether or not they exist, since a branch on that would be
  /// unpredictable.
  static constexpr std::size_t blind_hits = 3;

  /// `range` is a multiple of the stride. The terms start at its first value.
  template <class Set>
  GRADWIRE_HOST_INLINE static std::size_t run(Values* values, Range range, WeighedValues terms,
                                              std::uint32_t least, std::uint32_t* indices, float* kept) {
    using V = Pack<float, Set>;
    const bool streams =
        terms.beyond_cache && reinterpret_cast<std::uintptr_t>(values + range.begin) % cache_line == 0;
    std::array<float, stride> copy;  // What has been streamed would be slow to read back.
    std::size_t count = 0;
    for (std::size_t i = range.begin; i < range.end; i += stride) {
      if constexpr (Writes) write<V, Set>(terms, i - range.begin, streams, copy.data(), values + i);
      const float* const own = Writes ? copy.data() : values + i;
      std::uint64_t hits = 0;
      GRADWIRE_UNROLL
      for (std::size_t lane = 0; lane < stride; lane += V::lanes) {
        if (!Writes && lane * sizeof(float) % cache_line == 0) prefetch_ahead(own + lane);
        hits |= std::uint64_t{Set::lane_bits((to_bits(abs(load<V>(own + lane))) >= least).raw)} << lane;
      }
      const auto found = static_cast<std::size_t>(std::popcount(hits));
      GRADWIRE_UNROLL
      for (std::size_t hit = 0; hit < blind_hits; ++hit)
        take_hit(hits, own, i, indices[count + hit], kept[count + hit]);
      for (std::size_t hit = blind_hits; hit < found; ++hit)
        take_hit(hits, own, i, indices[count + hit], kept[count + hit]);
      count += found;
    }
    if (streams) Set::end_streams();
    return count;
  }

 private:
  /// One stride, from the terms at `offset`.
  template <class V, class Set>
  GRADWIRE_HOST_INLINE static void write(const WeighedValues& terms, std::size_t offset, bool streams,
                                         float* copy, float* to) {
    GRADWIRE_UNROLL
    for (std::size_t lane = 0; lane < stride; lane += V::lanes) {
      const float* const gradient = terms.gradient.data() + offset + lane;
      const float* const residual = terms.residual.data() + offset + lane;
      if (lane * sizeof(float) % cache_line == 0) {
        prefetch_ahead(gradient);
        prefetch_ahead(residual);
      }
      const V x = terms.factor * load<V>(gradient) + load<V>(residual);
      store(x, copy + lane);
      streams ? Set::stream(x.raw, to + lane) : store(x, to + lane);
    }
  }

  GRADWIRE_HOST_INLINE static void take_hit(std::uint64_t& hits, const float* own, std::size_t first,
                                            std::uint32_t& index, float& value) {
    const auto lane = static_cast<std::size_t>(std::countr_zero(hits | std::uint64_t{1} << 63U));
    index = static_cast<std::uint32_t>(first + lane);
    value = own[lane];
    hits &= hits - 1;
  }
};

/// Finds the least and the largest key.
struct KeyRangeKernel {
  using Result = std::array<std::uint32_t, 2>;

  template <class Set>
  GRADWIRE_HOST_INLINE static Result run(std::span<const float> values) {
    using V = Pack<float, Set>;
    Bits<V> low = magnitude_bits, high = 0;
    std::size_t i = 0;
    for (; i + V::lanes <= values.size(); i += V::lanes) {
      low = min(low, to_bits(abs(load<V>(&values[i]))));
      high = max(high, to_bits(abs(load<V>(&values[i]))));
    }
    Result keys{magnitude_bits, 0};
    for (std::size_t lane = 0; lane < V::lanes; ++lane)
      keys = {min(keys[0], low.raw[lane]), max(keys[1], high.raw[lane])};
    for (; i < values.size(); ++i) keys = {min(keys[0], key_of(values[i])), max(keys[1], key_of(values[i]))};
    return keys;
  }
};

/// Appends the values in `range` whose key is at least `least`. There must be room for all of the range.
inline void collect(Isa isa, std::span<const float> values, Range range, std::uint32_t least,
                    Selection& into) {
  const Range whole{range.begin, range.end - range.size() % CollectKernel<false>::stride};
  into.count +=
      run_kernel<CollectKernel<false>>(isa, values.data(), whole, WeighedValues{}, least,
                                       into.indices.data() + into.count, into.values.data() + into.count);
  for (std::size_t i = whole.end; i < range.end; ++i) {
    if (key_of(values[i]) < least) continue;
    into.indices[into.count] = static_cast<std::uint32_t>(i);
    into.values[into.count++] = values[i];
  }
}

/// The same for values that it first writes, from terms with a residual. Returns false, and appends nothing,
/// if the range is not whole strides or if a value is not finite. Those have the largest keys, so only what
/// was collected needs the test.
inline bool write_and_collect(Isa isa, std::span<float> values, Range range, const WeighedValues& terms,
                              std::uint32_t least, Selection& into) {
  if (terms.gradient.empty() || terms.residual.empty() || range.size() % CollectKernel<true>::stride != 0)
    return false;
  const FlushToZero guard;
  const std::span<float> found = into.values.subspan(into.count);
  const std::size_t count = run_kernel<CollectKernel<true>>(isa, values.data(), range, terms, least,
                                                            into.indices.data() + into.count, found.data());
  if (run_kernel<KeyRangeKernel>(isa, std::span<const float>(found.first(count)))[1] >= infinity_bits)
    return false;
  into.count += count;
  return true;
}

/// Radix select: each round finds from a histogram which of 2048 equal stretches of keys holds the k-th
/// largest, and goes on within that. It is linear on any input, and the few keys of the last stretch are
/// selected directly.
inline Cutoff find_cutoff(std::span<const float> values, std::size_t k) {
  constexpr unsigned digit_bits = 11;
  auto [low, high] = run_kernel<KeyRangeKernel>(best_isa(), values);
  std::array<std::uint32_t, (1U << digit_bits) + 1> counts;  // The last is of keys outside the stretch.
  for (std::size_t within = values.size(); low < high && within >= counts.size() / 8;) {
    const unsigned shift =
        std::max<unsigned>(static_cast<unsigned>(std::bit_width(high - low)), digit_bits) - digit_bits;
    counts.fill(0);
    for (const float value : values)
      ++counts[key_of(value) - low <= high - low ? (key_of(value) - low) >> shift : counts.size() - 1];
    std::uint32_t digit = (high - low) >> shift;
    for (; counts[digit] < k; --digit) k -= counts[digit];
    within = counts[digit];
    low += digit << shift;
    high = std::min(high, low + ((1U << shift) - 1));
  }
  if (low == high) return {low, static_cast<std::uint32_t>(k)};
  std::size_t count = 0;
  for (const float value : values) {
    if (key_of(value) - low <= high - low) counts[count++] = key_of(value);
  }
  const std::span<std::uint32_t> keys(counts.data(), count);
  std::nth_element(keys.data(), &keys[k - 1], keys.data() + count, std::greater());
  const std::size_t larger = count_if(keys, [&](std::uint32_t key) { return key > keys[k - 1]; });
  return {keys[k - 1], static_cast<std::uint32_t>(k - larger)};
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
      for (std::size_t i = 0; i * chunk_length < count_; ++i) {
        const Range chunk = Range{0, count_}.chunk(i, chunk_length);
        make_room(chunk.size(), least, candidates);
        collect(isa, values, chunk, least, candidates);
      }
      if (candidates.count >= k_) break;
    }
    return keep_largest(candidates, k_);
  }

  /// Before `more` values are collected. If they might not fit, the k largest so far stay and the bar
  /// `least` rises above them, which keeps ties with the lower index and the time linear.
  void make_room(std::size_t more, std::uint32_t& least, Selection& candidates) const {
    if (candidates.count + more > room()) least = keep_largest(candidates, k_) + 1;
  }

  /// The most that is collected at once.
  static constexpr std::size_t chunk_length = 16 << 10;

 private:
  [[nodiscard]] std::uint32_t estimate(std::span<const float> values, std::span<float> room) const {
    const std::size_t samples = std::min(count_ / 128, chunk_length);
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
