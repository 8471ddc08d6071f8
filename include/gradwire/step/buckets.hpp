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

  // A `Plan` fills in these.
  Partition shares{};
  std::size_t tile_length = 0;
  Range tiles{};

  /// Calls `use(member, run)` on each tensor that `range` reaches into, with the run that the two share.
  void for_members(Range range, FunctionRef<void(const Member&, Range)> use) const {
    auto member =
        std::ranges::upper_bound(members, range.begin, {}, [](const Member& each) { return each.range.end; });
    for (; !range.empty() && member != members.end() && member->range.begin < range.end; ++member)
      use(*member, member->range.intersect(range));
  }
};

/// 0 and 1 for the two 16-bit types, and 2 for the type of the `Parameters`.
constexpr unsigned width_class(DType type) {
  if (type == DType::f16) return 0;
  return type == DType::bf16 ? 1 : 2;
}

/// Fills buckets of up to `limit` elements from the last tensor to the first, as backward produces them.
/// The plan depends on nothing else, the number of ranks included.
///
/// A bucket of several tensors is copied into one array, while a lone tensor is exchanged where it lies. So a
/// dense tensor goes alone once it is long enough that a copy costs more than a message. Compressed tensors
/// stay together, because a codec such as top-k chooses better among more values. Dense ones fill a bucket
/// only up to `dense_limit`, and only with weights of one type.
GRADWIRE_COLD inline std::vector<Bucket> plan_buckets(std::span<const Tensor> tensors, std::size_t limit,
                                                      std::size_t dense_limit,
                                                      FunctionRef<bool(const Tensor&)> compresses) {
  std::vector<Bucket> buckets;
  std::array<Bucket, 4>
      open{};  // Those that still have room: a dense one for each `width_class`, then this one.
  open[3].compressed = true;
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
    Bucket& bucket = open[compressed ? 3 : width_class(tensors[slot].weights.type())];
    if (bucket.count + count > (compressed ? limit : dense_limit)) close(bucket);
    bucket.members.push_back({slot, {}});
    bucket.count += count;
  }
  for (Bucket& bucket : open) close(bucket);
  return buckets;
}

}  // namespace gradwire::detail
