// The part of the ranks' weights that every step compares.

#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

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
/// before a sharded update overwrites it, and any lasting change within `turns` steps.
template <Device D>
class RollingChecksum {
 public:
  GRADWIRE_COLD RollingChecksum(
      const D& device, std::span<const Tensor> tensors, std::size_t turns = checksum_turns,
      FunctionRef<bool(std::size_t slot)> covers = [](std::size_t /*slot*/) { return true; })
      : turns_(turns),
        runs_(device, tensors, run_bytes(), covers),
        hashes_(device.template allocate<double>(runs_.size())) {}

  /// Adds a whole number to `total`, in the device's memory. The sum is exact, so its order does not matter.
  void add_next(const D& device, std::span<const Tensor> tensors, double* total) {
    if (runs_.size() == 0) return;
    device.for_indices(runs_.size(),
                       HashSlice{runs_.follow(device, tensors), hashes_.data(), turn_++, turns_});
    device.template accumulate<double>(total, Itself{}, read_only(hashes_.span()));
  }

  /// After totals that differed: throws the `Mismatch` that names the tensor. It goes by the last hashes,
  /// because a GPU has by now gathered the ranks' shards over the weights.
  GRADWIRE_COLD void report(Channel& channel, const D& device, std::span<const Tensor> tensors) const {
    std::vector<double> hashes(hashes_.size());
    device.download(std::as_bytes(hashes_.span()), std::as_writable_bytes(std::span(hashes)));
    auto next = hashes.begin();
    require_same_hashes(channel, tensors, [&, this](const Tensor& tensor) {
      std::uint64_t sum = 0;
      if (!std::ranges::binary_search(runs_.wanted(), static_cast<std::size_t>(&tensor - tensors.data())))
        return sum;
      for (std::size_t at = 0; at < tensor.weights.bytes().size(); at += run_bytes())
        sum += static_cast<std::uint64_t>(*next++);
      return sum;
    });
  }

 private:
  [[nodiscard]] std::size_t run_bytes() const { return turns_ * bytes_per_thread<D>; }

  std::size_t turns_;
  TensorRuns<D> runs_;
  Buffer<double> hashes_;
  std::size_t turn_ = 0;
};

/// A sharded update overwrites what one rank alone has written to a dense bucket, so only that very step can
/// notice it. This hashes those tensors whole, if that costs little: they are small, or go on to cross a
/// network from the host's memory.
template <Device D>
GRADWIRE_COLD std::optional<RollingChecksum<D>> checksum_of_shards(const D& device,
                                                                   std::span<const Tensor> tensors,
                                                                   std::span<const Bucket> buckets,
                                                                   bool spans_hosts) {
  constexpr std::size_t small_bytes = 256 << 10;
  std::vector<bool> dense(tensors.size());
  std::size_t bytes = 0;
  for (const Bucket& bucket : buckets) {
    for (const Member& member : bucket.members) {
      dense[member.slot] = !bucket.compressed;
      bytes += bucket.compressed ? 0 : tensors[member.slot].weights.bytes().size();
    }
  }
  if (bytes > small_bytes && !(spans_hosts && std::same_as<D, Host>)) return std::nullopt;
  return RollingChecksum<D>(device, tensors, 1, [&](std::size_t slot) -> bool { return dense[slot]; });
}

}  // namespace gradwire::detail
