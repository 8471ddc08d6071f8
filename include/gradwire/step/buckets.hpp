#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <span>
#include <utility>
#include <vector>

#include "gradwire/core/function_ref.hpp"
#include "gradwire/core/range.hpp"
#include "gradwire/core/tensor_table.hpp"

namespace gradwire::detail {

/// A tensor's place in its bucket.
struct Member {
  std::size_t slot = 0;
  Range range;
};

/// Whole tensors that travel together, laid end to end in the order of `add`.
struct Bucket {
  std::vector<Member> members;
  std::size_t count = 0;
  bool compressed = false;
};

/// Fills buckets of up to `limit` elements from the last tensor to the first, as backward produces them.
/// The plan depends on nothing else, the number of ranks included.
///
/// A bucket of several tensors is copied into one array, while a lone tensor is exchanged where it lies. So a
/// dense tensor goes alone once it is long enough that a copy costs more than a message. Compressed tensors
/// stay together, because a codec such as top-k chooses better among more values. Dense ones fill a bucket
/// only up to `dense_limit`.
GRADWIRE_COLD inline std::vector<Bucket> plan_buckets(std::span<const Tensor> tensors, std::size_t limit,
                                                      std::size_t dense_limit,
                                                      FunctionRef<bool(const Tensor&)> compresses) {
  std::vector<Bucket> buckets;
  std::array<Bucket, 2> open{Bucket{{}, 0, false}, Bucket{{}, 0, true}};  // Those that still have room.
  // A bucket leaves when its first tensor is ready, and takes that tensor's place in the order.
  const auto close = [&](Bucket& bucket) {
    if (bucket.members.empty()) return;
    std::reverse(bucket.members.begin(), bucket.members.end());
    std::size_t offset = 0;
    for (Member& member : bucket.members) {
      member.range = {offset, offset + tensors[member.slot].weights.size()};
      offset = member.range.end;
    }
    auto place = buckets.end();
    while (place != buckets.begin() && (place - 1)->members[0].slot < bucket.members[0].slot) --place;
    buckets.insert(place, std::exchange(bucket, {{}, 0, bucket.compressed}));
  };
  for (std::size_t slot = tensors.size(); slot-- > 0;) {
    const std::size_t count = tensors[slot].weights.size();
    if (count == 0 || tensors[slot].options.frozen) continue;
    const bool compressed = compresses(tensors[slot]);
    if (count >= (compressed ? limit : limit / 16)) {
      Bucket alone{{{slot, {}}}, count, compressed};
      close(alone);
      continue;
    }
    Bucket& bucket = open[compressed ? 1 : 0];
    if (bucket.count + count > (compressed ? limit : dense_limit)) close(bucket);
    bucket.members.push_back({slot, {}});
    bucket.count += count;
  }
  for (Bucket& bucket : open) close(bucket);
  return buckets;
}

}  // namespace gradwire::detail
