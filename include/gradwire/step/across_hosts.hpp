#pragma once

#include <algorithm>
#include <cstddef>
#include <map>
#include <memory>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "gradwire/comm/host_groups.hpp"
#include "gradwire/core/copy.hpp"
#include "gradwire/step/codec_plan.hpp"
#include "gradwire/step/outer_stage.hpp"
#include "gradwire/step/publish.hpp"
#include "gradwire/step/stage.hpp"

namespace gradwire::detail {

/// Compresses once per host. After the ranks of a host have summed their gradients densely, each has a slice
/// of some tensors. It exchanges those through the codec with the ranks that have the same seat on the other
/// hosts, and puts the mean in their place. All that follows sees a dense step of the host's ranks.
template <Real T, Device D>
class AcrossHosts final : public OuterStage<T, D> {
 public:
  /// Narrows the context of all ranks to those of this rank's host, and takes the codec's exchange out of
  /// `compression`. It is part of an operation of all ranks.
  GRADWIRE_COLD static std::unique_ptr<OuterStage<T, D>> open_among(std::string_view name,
                                                                    const HostGroups& hosts,
                                                                    StepContext<T, D>& step,
                                                                    CodecPlan<T, D>& compression,
                                                                    const SyncOptions& options) {
    Channel& world = *step.world;
    step.agreement = StepAgreement(step.table, step.plan.buckets(), world.size());
    step.agreement.weigh_among(hosts.members, hosts.count);
    step.host_part = HostPart{hosts.own, hosts.count};
    step.channel = world.open_for_data(name, hosts.own, 0);
    const std::shared_ptr<Channel> outer = world.open_for_data(name, hosts.seat, hosts.own);
    std::unique_ptr<OuterStage<T, D>> across;
    step.channel->run(name,
                      [&] { across = std::make_unique<AcrossHosts>(step, outer, compression, options); });
    return across;
  }

  /// `host` is the context of that dense sum, and `channel` has a rank of each host.
  GRADWIRE_COLD AcrossHosts(StepContext<T, D>& host, std::shared_ptr<Channel> channel,
                            CodecPlan<T, D>& compression, const SyncOptions& options)
      : host_(&host),
        slices_(cut_slices(compression, options)),
        stage_(table_, host.device, compression.traits,
               compression.plan(table_, for_slices(options), channel->size(), false, false), channel->size(),
               Ownership::gathered, for_slices(options)) {
    StepContext<T, D>& step = context();
    step.world = step.channel = std::move(channel);
    step.agreement.weigh_equally();
    stage_.attach(std::move(compression.exchange), options, true);
    for (std::size_t index = 0; index < step.plan.buckets().size(); ++index) {
      std::size_t& needs = needs_.emplace_back(0);
      for (const Member& member : step.bucket(index).members) {
        Slice& slice = slices_[member.slot];
        needs = std::max(needs, slice.host_bucket + 1);
        slice.bucket = index;
        slice.in_bucket = member.range;
      }
    }
    share_lags();
  }

  void open() override {
    context().votes.open(context().device);
    context().applied_steps = host_->applied_steps;
    summed_ = submitted_ = 0;
  }

  void forward(std::size_t buckets, bool overlapped) override {
    const std::size_t first = std::exchange(summed_, buckets);
    host_->device.side_by_side(buckets - first,
                               [&, this](std::size_t i) { take_sums(host_->bucket(first + i)); });
    while (submitted_ < needs_.size() && needs_[submitted_] <= buckets)
      stage_.submit(submitted_++, overlapped);
  }

  void drain() const override { stage_.drain(); }

  /// Each seat votes on its share across the hosts, and then the seats of a host add up what they have found.
  bool vote(FunctionRef<void(double*)> hash_weights, FunctionRef<bool()> goes_on) override {
    if (!stage_.vote(hash_weights, goes_on, 0)) return false;
    host_->votes.relay(*host_->channel, host_->device, context().votes);
    host_->votes.decide(*host_->channel, host_->device, context().inflow_limit.ceiling());
    return true;
  }

  void deliver() override {
    StepContext<T, D>& step = context();
    step.for_each_mean(
        {0, step.plan.tiles().size()},
        [&](D& worker, std::size_t /*tile*/, const Member& member, Range run, std::span<T> mean) {
          convert<T>(worker, mean,
                     run.within(member.range).of(step.tensor(member.slot).gradient.template as<T>()));
        });
    const auto home = [this](std::size_t slot) { return home_of(slot); };
    ShardGather<T, D> gather(*host_, home);
    for (std::size_t index = 0; index < host_->plan.buckets().size(); ++index) {
      const Bucket& bucket = host_->bucket(index);
      if (!host_->sharded() && host_->agreement.uses_any(bucket)) gather.submit(index, [](Range /*own*/) {});
      bucket.for_members(host_->owned(bucket), [&, this](const Member& member, Range run) {
        if (host_->agreement.used(member.slot))
          host_->means.point_at(bucket, member, run, home_of(member.slot));
      });
    }
    host_->channel->device().scheduler().drain();
    if (step.codec.selects && !step.codec.exact) share_lags();
  }

  void add_to_residual(const D& worker, std::size_t slot, Range part,
                       std::span<const float> values) override {
    const Slice& slice = slices_[slot];
    const Range common = slice.range.intersect(part);
    if (!common.empty())
      context().add_to_residual(worker, slice.bucket, slice.in_bucket.window(common.within(slice.range)),
                                common.within(part).of(values));
  }

  /// Each host has its own residual and velocity, and all have the same basis.
  GRADWIRE_COLD void visit_state(StateVisitor visit) override {
    std::map<std::string_view, std::size_t> slots;
    for (const Tensor& tensor : table_.parameters()) slots.emplace(tensor.name, slots.size());
    visit_feedback(context(), [&, this](State state) {
      if (state.tensor.empty()) return visit(state);
      const std::size_t slot = slots.at(state.tensor);
      if (state.spread == Spread::same) state.spread = Spread::sliced;
      state.offset = slices_[slot].range.begin;
      state.part = host_->part_of_host(slot, state.spread);
      visit(state);
    });
  }

  [[nodiscard]] StepContext<T, D>& context() override { return stage_.context(); }

 private:
  /// What this rank has of one tensor, which may be nothing.
  struct Slice {
    Range range;
    std::size_t host_bucket = 0, bucket = 0;
    Range in_bucket{};
  };

  /// Whole tensors have decided what is compressed, and the seats' verdict clips.
  static SyncOptions for_slices(SyncOptions options) {
    options.dense_below = 0;
    options.clip_norm = 0;
    return options;
  }

  /// Also fills the table, whose slots are the model's. Only the type and the length of its weights count.
  GRADWIRE_COLD std::vector<Slice> cut_slices(const CodecPlan<T, D>& compression,
                                              const SyncOptions& options) {
    std::vector<Slice> slices(host_->table.parameters().size());
    for (std::size_t index = 0; index < host_->plan.buckets().size(); ++index) {
      const Bucket& bucket = host_->bucket(index);
      bucket.for_members(bucket.shares[host_->rank()], [&](const Member& member, Range run) {
        slices[member.slot] = {run.within(member.range), index};
      });
    }
    for (std::size_t slot = 0; slot < slices.size(); ++slot) {
      const Tensor& whole = host_->tensor(slot);
      const Range range = slices[slot].range;
      Tensor slice{whole.name,
                   range.size() == whole.weights.size() ? whole.shape : Shape(),
                   part_of(whole.weights, range),
                   {},
                   whole.options,
                   {},
                   whole.fragment};
      slice.options.compress = compression.compresses(whole, options);
      table_.add(std::move(slice));
    }
    return slices;
  }

  [[nodiscard]] View home_of(std::size_t slot) const {
    return host_->means.home(host_->device, slot, dtype_of<T>());
  }

  /// A slice's gradient is the host's sum, in the tensor's home.
  void take_sums(const Bucket& bucket) {
    const Range share = bucket.shares[host_->rank()];
    bucket.for_members(share, [&, this](const Member& member, Range run) {
      const bool used = host_->agreement.used(member.slot);
      context().agreement.set_used(member.slot, used);
      const Range slice = run.within(member.range);
      table_.rebind({member.slot}, part_of(host_->tensor(member.slot).weights, slice),
                    used ? part_of(home_of(member.slot), slice) : View());
    });
    host_->for_each_mean(
        host_->plan.tiles_in(bucket, share),
        [this](D& worker, std::size_t /*tile*/, const Member& member, Range run, std::span<T> sums) {
          convert<T>(worker, sums, run.within(member.range).of(home_of(member.slot).template as<T>()));
        });
  }

  /// Seats that update the same tensor must do so alike.
  void share_lags() {
    copy_into(context().lags, host_->lags);
    host_->channel->host().all_reduce(array_bytes(host_->lags), reduction_of<float, Op::max>());
  }

  StepContext<T, D>* host_;
  TensorTable table_;
  std::vector<Slice> slices_;
  Stage<T, D> stage_;
  std::vector<std::size_t> needs_;  ///< So many of the host's buckets come before each of these.
  std::size_t summed_ = 0, submitted_ = 0;
};

}  // namespace gradwire::detail
