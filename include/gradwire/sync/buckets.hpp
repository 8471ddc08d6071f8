#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <functional>
#include <optional>
#include <span>
#include <utility>
#include <vector>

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
/// stay together, because a codec such as top-k chooses better among more values.
inline std::vector<Bucket> plan_buckets(std::span<const Tensor> tensors, std::size_t limit, bool compress) {
  std::vector<Bucket> buckets;
  std::array<std::optional<std::size_t>, 2> open;  // A dense and a compressed bucket that still have room.
  for (std::size_t slot = tensors.size(); slot-- > 0;) {
    const std::size_t count = tensors[slot].weights.size();
    if (count == 0) continue;
    const bool compressed = compress && tensors[slot].options.compress;
    std::optional<std::size_t>& current = open[compressed ? 1 : 0];
    const bool alone = count >= (compressed ? limit : limit / 16);
    std::size_t index = current.value_or(buckets.size());
    if (alone || !current || buckets[index].count + count > limit) {
      index = buckets.size();
      buckets.push_back({{}, 0, compressed});
      if (!alone) current = index;
    }
    buckets[index].members.push_back({slot, {0, count}});
    buckets[index].count += count;
  }
  for (Bucket& bucket : buckets) {
    std::ranges::reverse(bucket.members);
    std::size_t offset = 0;
    for (Member& member : bucket.members) {
      member.range = {offset, offset + member.range.size()};
      offset = member.range.end;
    }
  }
  // A bucket is complete when its first tensor is.
  std::ranges::sort(buckets, std::greater{}, [](const Bucket& bucket) { return bucket.members.front().slot; });
  return buckets;
}

/// Hands out the buckets of one step in the order of the plan, each once all of its tensors are ready. That
/// order is the same on every rank, however the tensors come.
class BucketQueue {
 public:
  BucketQueue(std::span<const Bucket> buckets, std::size_t slots) : ready_(slots), buckets_(buckets) {}

  void restart() {
    std::ranges::fill(ready_, char{0});
    next_bucket_ = next_member_ = 0;
  }

  void mark_ready(std::size_t slot) { ready_[slot] = 1; }
  void mark_all_ready() { std::ranges::fill(ready_, char{1}); }

  /// The next bucket, if it is ready.
  std::optional<std::size_t> pop() {
    if (next_bucket_ == buckets_.size()) return std::nullopt;
    const std::vector<Member>& members = buckets_[next_bucket_].members;
    for (; next_member_ < members.size(); ++next_member_) {
      if (ready_[members[next_member_].slot] == 0) return std::nullopt;
    }
    next_member_ = 0;
    return next_bucket_++;
  }

 private:
  std::vector<char> ready_;
  std::span<const Bucket> buckets_;
  std::size_t next_bucket_ = 0;
  std::size_t next_member_ = 0;
};

}  // namespace gradwire::detail
