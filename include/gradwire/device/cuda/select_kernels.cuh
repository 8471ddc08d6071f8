#pragma once

// The GPU's selection by magnitude: a radix select finds a cutoff, and a compaction keeps what reaches it, in
// the order of the indices. Each kernel reads what the one before it left, so the host waits for none.

#include <cstddef>
#include <cstdint>

#include "gradwire/core/range.hpp"
#include "gradwire/device/cuda/cooperation.cuh"
#include "gradwire/device/cuda/fragment.cuh"
#include "gradwire/device/selection.hpp"

namespace gradwire::detail {

/// Values, and their indices where those are not just their places.
struct Candidates {
  const float* values;
  const std::uint32_t* indices;
  std::size_t count;
};

/// What to select from: a shortlist if that has at least k values and did not overflow, or else all.
struct Source {
  Candidates all;
  Candidates shortlist{};  ///< Its count is its room.
  const std::uint32_t* listed = nullptr;
  std::size_t k = 0;

  [[nodiscard]] __device__ Candidates get() const {
    if (listed == nullptr || *listed < k || *listed > shortlist.count) return all;
    return {shortlist.values, shortlist.indices, *listed};
  }
};

/// The stretch of the values that one block has. It is whole tiles, in which each thread has a word of marks.
struct Segment {
  static constexpr std::size_t tile = std::size_t{block_threads} * 32;
  /// A thread reads two runs of eight values at a time, and each run makes a byte of marks.
  using Values = Fragment<float, 2, 8, block_threads * 8>;
  static constexpr std::size_t turn = std::size_t{block_threads} * Values::length;

  __device__ Segment(Grid grid, std::size_t count) {
    const std::size_t tiles = ceil_div(count, tile);
    begin = tiles * grid.block / grid.blocks * tile;
    end = tiles * (grid.block + 1) / grid.blocks * tile;
  }

  std::size_t begin = 0;
  std::size_t end = 0;
};

/// A radix select in the GPU's memory. It starts as zeros, and each round fixes more bits of the cutoff.
struct RadixState {
  static constexpr unsigned rounds = 3;
  static constexpr unsigned most_digits = 2048;
  GRADWIRE_INLINE static constexpr unsigned digits(unsigned round) { return round == 0 ? 2048 : 1024; }
  GRADWIRE_INLINE static constexpr unsigned shift(unsigned round) { return 20 - 10 * round; }

  std::uint32_t histograms[rounds][most_digits];  // NOLINT(*-c-arrays)
  Cutoff cutoffs[rounds];                         // NOLINT(*-c-arrays)
};

/// The cutoff after some rounds. Every block reads it off the last histogram, which saves a launch per round.
struct CutoffAfter {
  Cutoff start;
  RadixState* state = nullptr;
  unsigned rounds = 0;

  [[nodiscard]] __device__ Cutoff get(Grid grid) const {
    if (rounds == 0) return start;
    __shared__ Cutoff found;
    const unsigned round = rounds - 1;
    const Cutoff before = round == 0 ? start : state->cutoffs[round - 1];
    const std::uint32_t* histogram = state->histograms[round];
    const unsigned share = RadixState::digits(round) / block_threads;
    unsigned digit = RadixState::digits(round) - 1 - threadIdx.x * share;  // From the top down.
    std::uint32_t own = 0;
    for (unsigned i = 0; i < share; ++i) own += histogram[digit - i];
    const std::uint32_t through = block_sums(own).through;
    if (through - own < before.ties && before.ties <= through) {
      std::uint32_t ties = before.ties - (through - own);
      for (; histogram[digit] < ties; --digit) ties -= histogram[digit];
      found = {before.key + (digit << RadixState::shift(round)), ties};
      if (grid.block == 0) state->cutoffs[round] = found;
    }
    __syncthreads();
    return found;
  }
};

struct SampleKernel {
  const float* values;
  std::size_t stretch;
  float* sample;

  __device__ void operator()(Grid grid) const {
    sample[grid.thread()] = values[sample_place(grid.thread(), stretch)];
  }
};

/// Counts the next digit of the keys that agree with the cutoff so far.
struct HistogramKernel {
  Source source;
  CutoffAfter cutoff;

  __device__ void operator()(Grid grid) const {
    __shared__ std::uint32_t counts[RadixState::most_digits];  // NOLINT(*-c-arrays)
    const Candidates from = source.get();
    const std::uint32_t least = cutoff.get(grid).key;
    const unsigned digits = RadixState::digits(cutoff.rounds), shift = RadixState::shift(cutoff.rounds);
    for (unsigned digit = threadIdx.x; digit < digits; digit += block_threads) counts[digit] = 0;
    __syncthreads();
    const Segment segment(grid, from.count);
    for (std::size_t first = segment.begin + threadIdx.x * 8UL; first < segment.end; first += Segment::turn) {
      const Segment::Values own(from.values, first, from.count);
      GRADWIRE_UNROLL
      for (unsigned i = 0; i < Segment::Values::length; ++i) {
        const std::uint32_t digit = (key_of(own[i]) - least) >> shift;  // A smaller key wraps out of range.
        if (digit < digits && first + Segment::Values::offset(i) < from.count) atomicAdd(&counts[digit], 1U);
      }
    }
    __syncthreads();
    for (unsigned digit = threadIdx.x; digit < digits; digit += block_threads) {
      if (counts[digit] > 0) atomicAdd(&cutoff.state->histograms[cutoff.rounds][digit], counts[digit]);
    }
  }
};

/// One bit per value for a key above the cutoff, one for a tie with it, and each block's number of both.
struct Marks {
  std::uint32_t* above;
  std::uint32_t* ties;
  std::uint64_t* counts;

  /// Both numbers in one word, so that one sum serves both.
  __device__ static std::uint64_t count(std::uint32_t above_bits, std::uint32_t tie_bits) {
    return static_cast<std::uint64_t>(__popc(above_bits)) | static_cast<std::uint64_t>(__popc(tie_bits))
                                                                << 32U;
  }
};

struct MarkKernel {
  Source source;
  CutoffAfter cutoff;
  Marks marks;

  __device__ void operator()(Grid grid) const {
    const Candidates from = source.get();
    const std::uint32_t least = cutoff.get(grid).key;
    const Segment segment(grid, from.count);
    std::uint64_t marked = 0;
    for (std::size_t first = segment.begin + threadIdx.x * 8UL; first < segment.end; first += Segment::turn) {
      const Segment::Values own(from.values, first, from.count);
      GRADWIRE_UNROLL
      for (unsigned run = 0; run < Segment::Values::length; run += 8) {
        const std::size_t place = first + Segment::Values::offset(run);
        std::uint32_t above = 0, ties = 0;
        GRADWIRE_UNROLL
        for (unsigned i = 0; i < 8; ++i) {
          above |= static_cast<std::uint32_t>(key_of(own[run + i]) > least) << i;
          ties |= static_cast<std::uint32_t>(key_of(own[run + i]) == least) << i;
        }
        // The zeros past the end would tie with a cutoff of zero.
        if (place + 8 > from.count) ties &= place < from.count ? (1U << (from.count - place)) - 1 : 0;
        reinterpret_cast<std::uint8_t*>(marks.above)[place / 8] = static_cast<std::uint8_t>(above);
        reinterpret_cast<std::uint8_t*>(marks.ties)[place / 8] = static_cast<std::uint8_t>(ties);
        marked += Marks::count(above, ties);
      }
    }
    marked = block_sums(marked).total;
    if (threadIdx.x == 0) marks.counts[grid.block] = marked;
  }
};

/// Where a compaction writes. What does not fit is counted and dropped.
struct Kept {
  std::uint32_t* indices;
  float* values;
  std::size_t room;
  std::uint32_t* count = nullptr;
};

/// Copies out what was marked. It runs on the grid that `MarkKernel` had, and reads only the values it keeps.
struct CompactKernel {
  Source source;
  Marks marks;
  const Cutoff* cutoff;  ///< Says how many ties stay: the first ones. Without it, all do.
  Kept kept;

  __device__ void operator()(Grid grid) const {
    const Candidates from = source.get();
    const std::uint32_t most_ties = cutoff == nullptr ? ~0U : cutoff->ties;
    const auto place_after = [&](std::uint64_t marked) {
      return static_cast<std::uint32_t>(marked) + min(static_cast<std::uint32_t>(marked >> 32U), most_ties);
    };
    std::uint64_t passed = 0;
    for (unsigned block = threadIdx.x; block < grid.block; block += block_threads)
      passed += marks.counts[block];
    passed = block_sums(passed).total;

    const Segment segment(grid, from.count);
    for (std::size_t first = segment.begin + threadIdx.x * 32UL; first < segment.end;
         first += Segment::tile) {
      const std::uint32_t above = marks.above[first / 32], ties = marks.ties[first / 32];
      const Sums<std::uint64_t> sums = block_sums(Marks::count(above, ties));
      std::uint64_t before = passed + sums.through - Marks::count(above, ties);
      for (std::uint32_t left = above | ties; left != 0; left &= left - 1) {
        const std::uint32_t bit = left & (0U - left);
        const std::uint32_t place = place_after(before);
        before += Marks::count(above & bit, ties & bit);
        if (place_after(before) == place || place >= kept.room) continue;
        const std::size_t at = first + static_cast<std::size_t>(__popc(bit - 1));
        kept.indices[place] = from.indices == nullptr ? static_cast<std::uint32_t>(at) : from.indices[at];
        kept.values[place] = from.values[at];
      }
      passed += sums.total;
    }
    if (kept.count != nullptr && grid.block == grid.blocks - 1 && threadIdx.x == 0)
      *kept.count = place_after(passed);
  }
};

/// The indices of one launch all differ, and launches run in order, so sums are the same every time.
struct ScatterAddKernel {
  Candidates terms;
  float factor;
  float* sums;
  std::size_t length;
  volatile std::uint64_t* stray;  ///< Gets the length and an index that is not below it, in its two halves.

  __device__ void operator()(Grid grid) const {
    for (std::size_t i = grid.thread(); i < terms.count; i += grid.threads()) {
      const std::uint32_t index = terms.indices[i];
      if (index < length) {
        sums[index] += factor * terms.values[i];
      } else {
        *stray = length << 32U | index;
      }
    }
  }
};

}  // namespace gradwire::detail
