#pragma once

#include <concepts>
#include <cstddef>
#include <span>

#include "gradwire/device/stream_copy.hpp"
#include "gradwire/step/exchange.hpp"

namespace gradwire::detail {

/// One task of `update_and_publish`: the all-gather of a chunk of a dense bucket's weights, in their own
/// type.
template <Real T, Device D>
bool publish_chunk(StepContext<T, D>& step, Task& task) {
  const Bucket& bucket = step.bucket(task.item);
  const Chunk chunk = step.chunk(bucket, task.chunk);
  const auto weights = [&](std::size_t slot) { return step.tensor(slot).weights; };
  const View first = weights(bucket.members[0].slot);
  const bool packs = bucket.members.size() > 1;
  const View all = packs ? View(task.room, first.type()) : first;
  const Range own = chunk[step.rank()];
  if (packs && !task.resumed()) repack<T>(step.device, Way::pack, bucket, own, part_of(all, own), weights);
  if (!step.channel->device().all_gather(task, all.bytes(), chunk.times(size_of(all.type())))) return false;
  if (!packs) return true;
  step.device.side_by_side(2, [&](std::size_t side) {
    const Range others = side == 0 ? Range{0, own.begin} : Range{own.end, bucket.count};
    repack<T>(step.device, Way::unpack, bucket, others, part_of(all, others),
              [&](std::size_t slot) { return step.agreement.used(slot) ? weights(slot) : View(); });
  });
  return true;
}

/// Calls `update` on all tiles, which skips those that this rank does not own, and gives every rank the new
/// weights of sharded buckets. One thread sends each chunk while it is still in the cache. Several threads
/// take a bucket at a time, and a GPU all in one launch. `owned_bytes` is the size of what this rank updates.
template <Real T, Device D>
void update_and_publish(StepContext<T, D>& step, std::size_t owned_bytes,
                        FunctionRef<void(Range tiles)> update) {
  if (!step.sharded()) return update({0, step.plan.tiles().size()});
  Collectives& collectives = step.channel->device();
  const auto publish = [&](Task& task) { return publish_chunk(step, task); };
  collectives.group().wire().bypass_cache(owned_bytes >= beyond_cache_bytes / 2);
  const bool in_one_go = !std::same_as<D, Host>;
  if (in_one_go) update({0, step.plan.tiles().size()});
  for (std::size_t index = 0; index < step.plan.buckets().size(); ++index) {
    const Bucket& bucket = step.bucket(index);
    if (!step.agreement.uses_any(bucket)) continue;
    const bool by_chunk = !in_one_go && !bucket.compressed && step.device.threads() == 1;
    if (!in_one_go && !by_chunk) update(step.plan.tiles_in(bucket, step.owned(bucket)));
    const std::size_t width = size_of(step.tensor(bucket.members[0].slot).weights.type());
    for (Task task{.item = index, .in_lane = true}; !bucket.compressed; ++task.chunk) {
      const Chunk chunk = step.chunk(bucket, task.chunk);
      if (chunk.window.empty()) break;
      if (by_chunk) update(step.plan.tiles_in(bucket, chunk[step.rank()]));
      collectives.scheduler().submit(publish, task,
                                     bucket.members.size() > 1 ? bucket.padded_count * width : 0,
                                     chunk.longest() * collectives.group().peers() * width);
    }
  }
  collectives.scheduler().drain();
  collectives.group().wire().bypass_cache(false);
}

}  // namespace gradwire::detail
