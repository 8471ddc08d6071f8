#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "gradwire/core/algorithms.hpp"
#include "gradwire/core/device.hpp"
#include "gradwire/core/function_ref.hpp"
#include "gradwire/core/range.hpp"
#include "gradwire/core/tensor_table.hpp"

namespace gradwire::detail {

/// A tensor's place in its bucket.
struct Member {
  std::size_t slot = 0;
  Range range;
};

/// Whole tensors that travel together, laid end to end.
struct Bucket {
  std::vector<Member> members;
  std::size_t count = 0;
  bool compressed = false;
  /// If its members are matrices that each have one owner: where each rank's begin, and then the end.
  std::vector<std::size_t> cuts{};

  // A `Plan` fills in these.
  Partition shares{};
  std::size_t padded_count = 0;  ///< The length of the array into which it is packed.
  std::size_t tile_length = 0;
  Range tiles{};

  /// The tensors that `range` reaches into.
  [[nodiscard, gnu::noinline]] std::span<const Member> members_in(Range range) const {
    const std::size_t first =
        partition_index(members, [&](const Member& each) { return each.range.end <= range.begin; });
    std::size_t end = first;
    while (!range.empty() && end < members.size() && members[end].range.begin < range.end) ++end;
    return {members.data() + first, end - first};
  }

  /// Calls `use(member, run)` on each of them, with the run that it shares with `range`.
  void for_members(Range range, FunctionRef<void(const Member&, Range)> use) const {
    for (const Member& member : members_in(range)) use(member, member.range.intersect(range));
  }

  /// The same in `side_by_side` of a device.
  template <Device D>
  void for_members(const D& device, Range range, FunctionRef<void(const Member&, Range)> use) const {
    const std::span<const Member> some = members_in(range);
    device.side_by_side(some.size(), [&](std::size_t i) { use(some[i], some[i].range.intersect(range)); });
  }
};

/// 0 and 1 for the two 16-bit types, and 2 for the type of the `Parameters`.
constexpr unsigned width_class(DType type) {
  if (type == DType::f16) return 0;
  return type == DType::bf16 ? 1 : 2;
}

/// Lays a bucket's members end to end, and adds it to `buckets`. A bucket leaves when its first tensor is
/// ready, and takes that tensor's place in the order.
GRADWIRE_COLD inline void insert_bucket(std::vector<Bucket>& buckets, Bucket bucket,
                                        std::span<const Tensor> tensors) {
  if (bucket.members.empty()) return;
  bucket.count = 0;
  for (Member& member : bucket.members) {
    member.range = {bucket.count, bucket.count + tensors[member.slot].weights.size()};
    bucket.count = member.range.end;
  }
  const auto first_slot = [](const Bucket& each) {
    std::size_t first = SIZE_MAX;
    for (const Member& member : each.members) first = std::min(first, member.slot);
    return first;
  };
  const std::size_t own = first_slot(bucket);
  const std::size_t place =
      partition_index(buckets, [&](const Bucket& each) { return first_slot(each) >= own; });
  buckets.insert(buckets.begin() + static_cast<std::ptrdiff_t>(place), std::move(bucket));
}

/// Gives each dense matrix, whole, to the rank that has the least work so far. A bucket has a share of about
/// `limit` elements for each rank, so that all links and all ranks are busy at once.
class MatrixAssignment {
 public:
  MatrixAssignment(std::span<const Tensor> tensors, int ranks, std::size_t limit)
      : tensors_(tensors), limit_(limit), work_(static_cast<std::size_t>(ranks)), shares_(work_.size()) {}

  GRADWIRE_COLD void add(std::size_t slot, std::vector<Bucket>& buckets) {
    const Tensor& tensor = tensors_[slot];
    const std::size_t owner = index_of_least(work_);
    const MatrixShape shape = matrix_of(tensor);
    // A product of the matrix with its transpose takes so many multiplications.
    work_[owner] += static_cast<double>(tensor.weights.size() * std::min(shape.rows, shape.columns));
    Bucket& share = shares_[owner];
    if (tensor.weights.type() != type_ || (share.count > 0 && share.count + tensor.weights.size() > limit_))
      close(buckets);
    type_ = tensor.weights.type();
    share.members.push_back({slot, {}});
    share.count += tensor.weights.size();
  }

  GRADWIRE_COLD void close(std::vector<Bucket>& buckets) {
    Bucket bucket;
    bucket.cuts = {0};
    for (Bucket& share : shares_) {
      bucket.members.insert(bucket.members.end(), share.members.begin(), share.members.end());
      bucket.cuts.push_back(bucket.cuts.back() + share.count);
      share = Bucket();
    }
    insert_bucket(buckets, std::move(bucket), tensors_);
  }

 private:
  std::span<const Tensor> tensors_;
  std::size_t limit_;
  std::vector<double> work_;    ///< By rank, as is the next.
  std::vector<Bucket> shares_;  ///< Of the bucket that is being filled.
  DType type_ = DType::f32;
};

/// In elements.
struct BucketLimits {
  std::size_t compressed, dense;
  std::size_t dense_alone;  ///< A dense tensor of this length is a bucket of its own.
};

/// Fills buckets from the last tensor to the first, as backward produces them.
///
/// A bucket of several tensors is copied into one array, while a lone tensor is exchanged where it lies. So a
/// dense tensor goes alone once it is long enough that a copy costs more than a message. Compressed tensors
/// stay together, because a codec such as top-k chooses better among more values. A dense bucket has weights
/// of one type.
///
/// With several `matrix_owners`, each dense matrix that `stays_whole` lies in the share of one of so many
/// ranks. Nothing else depends on the number of ranks.
GRADWIRE_COLD inline std::vector<Bucket> plan_buckets(std::span<const Tensor> tensors, BucketLimits limits,
                                                      FunctionRef<bool(const Tensor&)> compresses,
                                                      int matrix_owners,
                                                      FunctionRef<bool(const Tensor&)> stays_whole) {
  std::vector<Bucket> buckets;
  // Those that still have room: a dense one for each `width_class`, and then a compressed one.
  std::array<Bucket, 4> open{};
  open[3].compressed = true;
  MatrixAssignment matrices(tensors, matrix_owners, limits.compressed);
  const auto close = [&](Bucket& bucket) {
    std::reverse(bucket.members.begin(), bucket.members.end());
    insert_bucket(buckets, std::exchange(bucket, {{}, 0, bucket.compressed}), tensors);
  };
  const auto add = [&](std::size_t slot) {
    const std::size_t count = tensors[slot].weights.size();
    if (count == 0 || tensors[slot].options.frozen) return;
    const bool compressed = compresses(tensors[slot]);
    if (!compressed && matrix_owners > 1 && stays_whole(tensors[slot])) return matrices.add(slot, buckets);
    if (count >= (compressed ? limits.compressed : limits.dense_alone))
      return insert_bucket(buckets, {{{slot, {}}}, count, compressed}, tensors);
    Bucket& bucket = open[compressed ? 3 : width_class(tensors[slot].weights.type())];
    if (bucket.count + count > (compressed ? limits.compressed : limits.dense)) close(bucket);
    bucket.members.push_back({slot, {}});
    bucket.count += count;
  };
  for (std::size_t fragment = 0, left = tensors.size(); left > 0; ++fragment) {
    for (std::size_t slot = tensors.size(); slot-- > 0;) {
      if (tensors[slot].fragment != fragment) continue;
      add(slot);
      --left;
    }
    for (Bucket& bucket : open) close(bucket);
    matrices.close(buckets);
  }
  return buckets;
}

}  // namespace gradwire::detail
