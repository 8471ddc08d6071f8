#pragma once

#include <concepts>
#include <cstddef>
#include <span>

#include "gradwire/core/algorithms.hpp"
#include "gradwire/device/stream_copy.hpp"
#include "gradwire/step/exchange.hpp"

namespace gradwire::detail {

/// All-gathers of dense buckets, from each rank's share of some tensors into all of them, in their own type.
/// It must live until the scheduler has been drained.
template <Real T, Device D>
class ShardGather {
 public:
  /// `tensor_of` is asked only for the slots that the step uses.
  ShardGather(StepContext<T, D>& step, FunctionRef<View(std::size_t slot)> tensor_of)
      : step_(step), tensor_of_(tensor_of) {}

  /// Calls `before` with this rank's part of each chunk, and then sends that.
  void submit(std::size_t index, FunctionRef<void(Range)> before) {
    const Bucket& bucket = step_.bucket(index);
    Collectives& collectives = step_.channel->device();
    const std::size_t width = size_of(first_used(bucket).type());
    for (Task task{.item = index, .in_lane = true};; ++task.chunk) {
      const Chunk chunk = step_.chunk(bucket, task.chunk);
      if (chunk.window.empty()) return;
      before(chunk[step_.rank()]);
      collectives.scheduler().submit(*this, task, bucket.members.size() > 1 ? bucket.padded_count * width : 0,
                                     chunk.longest() * collectives.group().peers() * width);
    }
  }

  bool operator()(Task& task) const {
    const Bucket& bucket = step_.bucket(task.item);
    const Chunk chunk = step_.chunk(bucket, task.chunk);
    const auto tensor = [this](std::size_t slot) {
      return step_.agreement.used(slot) ? tensor_of_(slot) : View();
    };
    const bool packs = bucket.members.size() > 1;
    const View all = packs ? View(task.room, first_used(bucket).type()) : first_used(bucket);
    const Range own = chunk[step_.rank()];
    if (packs && !task.resumed()) repack<T>(step_.device, Way::pack, bucket, own, part_of(all, own), tensor);
    if (!step_.channel->device().all_gather(task, all.bytes(), chunk.times(size_of(all.type()))))
      return false;
    step_.device.side_by_side(packs ? 2 : 0, [&, this](std::size_t side) {
      const Range others = side == 0 ? Range{0, own.begin} : Range{own.end, bucket.count};
      repack<T>(step_.device, Way::unpack, bucket, others, part_of(all, others), tensor);
    });
    return true;
  }

 private:
  [[nodiscard]] View first_used(const Bucket& bucket) const {
    const auto is_used = [this](const Member& member) { return step_.agreement.used(member.slot); };
    return tensor_of_(bucket.members[find_index(bucket.members, is_used)].slot);
  }

  StepContext<T, D>& step_;
  FunctionRef<View(std::size_t)> tensor_of_;
};

/// Calls `update` on all tiles, which skips those that this rank does not own, and gives every rank the new
/// weights of sharded buckets. One thread sends each chunk while it is still in the cache. Several threads
/// take a bucket at a time, and a GPU all in one launch. `owned_bytes` is the size of what this rank updates.
template <Real T, Device D>
void update_and_publish(StepContext<T, D>& step, std::size_t owned_bytes,
                        FunctionRef<void(Range tiles)> update) {
  if (!step.sharded()) return update({0, step.plan.tiles().size()});
  Collectives& collectives = step.channel->device();
  const auto weights = [&](std::size_t slot) { return step.tensor(slot).weights; };
  ShardGather<T, D> gather(step, weights);
  collectives.group().wire().bypass_cache(owned_bytes >= beyond_cache_bytes / 2);
  const bool in_one_go = !std::same_as<D, Host>;
  if (in_one_go) update({0, step.plan.tiles().size()});
  for (std::size_t index = 0; index < step.plan.buckets().size(); ++index) {
    const Bucket& bucket = step.bucket(index);
    if (!step.agreement.uses_any(bucket)) continue;
    const bool by_chunk = !in_one_go && !bucket.compressed && step.device.threads() == 1;
    if (!in_one_go && !by_chunk) update(step.plan.tiles_in(bucket, step.owned(bucket)));
    if (bucket.compressed) continue;
    gather.submit(index, [&](Range own) {
      if (by_chunk) update(step.plan.tiles_in(bucket, own));
    });
  }
  collectives.scheduler().drain();
  collectives.group().wire().bypass_cache(false);
}

}  // namespace gradwire::detail
