// The part of the ranks' weights that every step compares.

#pragma once

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "gradwire/core/algorithms.hpp"
#include "gradwire/core/copy.hpp"
#include "gradwire/step/buckets.hpp"
#include "gradwire/step/replica_check.hpp"
#include "gradwire/step/tensor_runs.hpp"

namespace gradwire::detail {

/// The number of steps in which the default `RollingChecksum` covers every weight.
inline constexpr std::size_t checksum_turns = 96;

/// Hashes the slice of each run whose turn it is.
struct HashSlice {
  const ByteRun* runs;
  double* hashes;
  std::size_t turn, turns;

  GRADWIRE_INLINE void operator()(std::size_t index) const {
    const ByteRun run = runs[index];
    const std::size_t length = ceil_div(run.size, turns * cache_line) * cache_line;
    const std::size_t at = turn % ceil_div(run.size, length) * length;
    const std::size_t size = run.size - at < length ? run.size - at : length;
    hashes[index] = static_cast<std::uint32_t>(checksum(run.first + at, size, run.offset + at));
  }
};

struct Itself {
  template <Value V>
  GRADWIRE_INLINE V operator()(const V& x) const {
    return x;
  }
};

/// Hashes another slice of every tensor at each step. Ranks thus notice a change to a whole tensor at once,
/// and any lasting change within `turns` steps.
template <Device D>
class RollingChecksum {
 public:
  GRADWIRE_COLD RollingChecksum(
      const D& device, std::span<const Tensor> tensors, std::size_t turns = checksum_turns,
      FunctionRef<bool(std::size_t slot)> covers = [](std::size_t /*slot*/) { return true; })
      : turns_(turns),
        run_bytes_(run_bytes_for(tensors, turns)),
        runs_(device, tensors, run_bytes_, covers),
        hashes_(device.template allocate<double>(runs_.size())) {}

  /// For ranks that have not all made the same calls.
  void set_turn(std::int64_t turn) { turn_ = static_cast<std::size_t>(turn); }

  /// Adds a whole number to `total`, in the device's memory. The sum is exact, so its order does not matter.
  void add_next(D& device, std::span<const Tensor> tensors, double* total) {
    if (runs_.size() == 0) return;
    const ByteRun* const runs = runs_.follow(device, tensors);
    const std::size_t floats = std::max<std::size_t>(runs_.bytes() / turns_ / sizeof(float), 1);
    device.in_parallel(floats, [&, this](D& worker, Range share) {
      const Range own{share.begin * runs_.size() / floats, share.end * runs_.size() / floats};
      worker.for_indices(own.size(), HashSlice{runs + own.begin, hashes_.data() + own.begin, turn_, turns_});
    });
    ++turn_;
    device.template accumulate<double>(total, Itself{}, read_only(hashes_.span()));
  }

  /// After totals that differed: throws the `Mismatch` that names the tensor. It goes by the last hashes,
  /// because a GPU has by now gathered the ranks' shards over the weights.
  GRADWIRE_COLD void report(Channel& channel, const D& device, std::span<const Tensor> tensors) const {
    std::vector<double> hashes(hashes_.size());
    device.download(std::as_bytes(hashes_.span()), array_bytes(hashes));
    auto next = hashes.begin();
    require_same_hashes(channel, tensors, [&, this](const Tensor& tensor) {
      std::uint64_t sum = 0;
      const auto slot = static_cast<std::size_t>(&tensor - tensors.data());
      if (!std::binary_search(runs_.wanted().begin(), runs_.wanted().end(), slot)) return sum;
      for (std::size_t at = 0; at < tensor.weights.bytes().size(); at += run_bytes_)
        sum += static_cast<std::uint64_t>(*next++);
      return sum;
    });
  }

 private:
  /// The host reads long runs fastest. Their number is bounded, so that a double holds the sum of the hashes.
  GRADWIRE_COLD static std::size_t run_bytes_for(std::span<const Tensor> tensors, std::size_t turns) {
    constexpr std::size_t most_runs = 1 << 18, least = std::same_as<D, Host> ? 256 << 10 : 0;
    std::size_t bytes = 0;
    for (const Tensor& tensor : tensors) bytes += tensor.weights.bytes().size();
    return round_up(std::max({bytes / most_runs, least, turns * bytes_per_thread<D>}), cache_line);
  }

  std::size_t turns_, run_bytes_;
  TensorRuns<D> runs_;
  Buffer<double> hashes_;
  std::size_t turn_ = 0;
};

/// A sharded update overwrites what one rank alone has written to a dense bucket, so only that very step can
/// notice it. This hashes those tensors whole.
template <Device D>
GRADWIRE_COLD RollingChecksum<D> checksum_of_shards(const D& device, std::span<const Tensor> tensors,
                                                    std::span<const Bucket> buckets) {
  std::vector<bool> dense(tensors.size());
  for (const Bucket& bucket : buckets) {
    for (const Member& member : bucket.members) dense[member.slot] = !bucket.compressed;
  }
  return {device, tensors, 1, [&](std::size_t slot) -> bool { return dense[slot]; }};
}

}  // namespace gradwire::detail
