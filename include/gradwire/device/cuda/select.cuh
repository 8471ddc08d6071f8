#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "gradwire/device/cuda/select_kernels.cuh"
#include "gradwire/device/cuda/stream.cuh"

namespace gradwire::detail {

/// Queues the kernels of a selection.
class GpuSelector {
 public:
  explicit GpuSelector(const Stream& stream) : stream_(stream) {}

  void at_least(std::span<const float> values, std::uint32_t key, const Kept& kept) const {
    compact({{values.data(), nullptr, values.size()}}, {{key, 0}}, nullptr, kept);
  }

  /// The `kept.room` largest. Of a long array, as on the host, a sample suggests a key that slightly more
  /// reach, and one pass lists those. The exact select then reads that list, or everything if the sample
  /// misled.
  void largest(std::span<const float> values, const Kept& kept) const {
    const Candidates all{values.data(), nullptr, values.size()};
    const std::size_t rank = sample_rank(kept.room, samples, all.count);
    if (all.count < least_to_sample || rank > samples / 8) return select_exactly({all}, kept);

    const std::size_t stretch = all.count / samples;
    const std::size_t room = 2 * rank * stretch;
    const auto sample = stream_.scratch<float>(samples);
    const auto listed_values = stream_.scratch<float>(room);
    const auto listed_indices = stream_.scratch<std::uint32_t>(room + 1);
    const auto state = stream_.scratch<std::byte>(sizeof(RadixState));
    const Kept list{listed_indices.span().data(), listed_values.span().data(), room,
                    &listed_indices.span()[room]};

    stream_.launch(samples / block_threads, SampleKernel{all.values, stretch, sample.span().data()});
    // Two rounds leave the key a little too low, which does no harm.
    compact({all}, search({{sample.span().data(), nullptr, samples}}, rank, 2, state.span()), nullptr, list);
    select_exactly({all, {list.values, list.indices, room}, list.count, kept.room}, kept);
  }

 private:
  static constexpr std::size_t samples = 32 << 10;
  /// A shorter array stays in the GPU's cache, where more passes cost less than more launches.
  static constexpr std::size_t least_to_sample = 2 << 20;

  void select_exactly(const Source& source, const Kept& kept) const {
    const auto state = stream_.scratch<std::byte>(sizeof(RadixState));
    const CutoffAfter cutoff = search(source, kept.room, RadixState::rounds, state.span());
    compact(source, cutoff, &cutoff.state->cutoffs[RadixState::rounds - 1], kept);
  }

  [[nodiscard]] CutoffAfter search(const Source& source, std::size_t k, unsigned rounds,
                                   std::span<std::byte> state) const {
    stream_.fill(state, std::byte{0});
    CutoffAfter cutoff{{0, static_cast<std::uint32_t>(k)}, reinterpret_cast<RadixState*>(state.data())};
    for (; cutoff.rounds < rounds; ++cutoff.rounds)
      stream_.launch(blocks_for(source), HistogramKernel{source, cutoff});
    return cutoff;
  }

  void compact(const Source& source, const CutoffAfter& cutoff, const Cutoff* tie_limit,
               const Kept& kept) const {
    const unsigned blocks = blocks_for(source);
    const std::size_t words = round_up(source.all.count, Segment::tile) / 32;
    const auto bits = stream_.scratch<std::uint32_t>(2 * words);
    const auto counts = stream_.scratch<std::uint64_t>(blocks);
    const Marks marks{bits.span().data(), bits.span().data() + words, counts.span().data()};
    stream_.launch(blocks, MarkKernel{source, cutoff, marks});
    stream_.launch(blocks, CompactKernel{source, marks, tie_limit, kept});
  }

  /// Few, since each block adds up the counts of all before it.
  [[nodiscard]] unsigned blocks_for(const Source& source) const {
    return stream_.blocks_for(ceil_div(source.all.count, Segment::tile), 8);
  }

  const Stream& stream_;
};

}  // namespace gradwire::detail
