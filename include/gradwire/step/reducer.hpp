#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <utility>

#include "gradwire/comm/backend.hpp"
#include "gradwire/comm/host_groups.hpp"
#include "gradwire/step/broadcast.hpp"
#include "gradwire/step/compression.hpp"

namespace gradwire::detail {

struct Traffic {
  std::uint64_t bytes = 0;
  std::uint64_t messages = 0;
};

/// Turns the ranks' gradients into a mean and a verdict, in one `Stage` of all ranks, or in one of each
/// host's and then `AcrossHosts`. It owns the channels of a sync.
template <Real T, Device D>
class Reducer {
 public:
  /// Checks that ranks agree, and copies rank 0's weights to all. `whole_matrices` is for a
  /// `MatrixOptimizer`.
  GRADWIRE_COLD Reducer(std::string_view name, AnyBackend& world, const Parameters<T, D>& parameters,
                        Compression<T, D> compression, Ownership ownership, const SyncOptions& options,
                        bool whole_matrices)
      : hosts_(hosts_for(world.channel(), *parameters.table(), compression, options)),
        stage_(*parameters.table(), parameters.device().for_one_sync(), compression.traits,
               compression.plan(*parameters.table(), options, hosts_ ? hosts_->size() : world.size(),
                                whole_matrices, hosts_.has_value()),
               hosts_ ? hosts_->size() : world.size(), ownership, options),
        commit_feedback_(compression.commit) {
    StepContext<T, D>& step = context();
    auto accelerator = AcceleratorFor<D>::make(step.device, world.channel().accelerator());
    step.world = step.channel = world.channel().open(name, 0, 0);
    channel().attach(std::move(accelerator));
    channel().run(name, [&, this] {
      const bool same_weights = introduce(parameters, compression, options, whole_matrices);
      const bool compresses = compression.compresses_any(step.table, options);
      if (hosts_) across_ = compression.open_across_hosts(name, *hosts_, step, compression, options);
      stage_.attach(std::move(compression.exchange), options, compresses);
      if (options.broadcast) broadcast_tensors(channel(), *parameters.table(), same_weights);
    });
  }

  /// `Channel::run` on all channels at once, so that a failure reaches a rank wherever it waits.
  void run(std::string_view operation, FunctionRef<void()> body) const {
    if (!across_) return channel().run(operation, body);
    channel().run(operation, [&, this] {
      context().channel->run(operation, [&, this] { outer_channel().run(operation, body); });
    });
  }

  void cancel() const {
    for (Channel* each : {&channel(), context().channel.get(), &outer_channel()}) each->cancel();
  }

  /// Whether work that was queued on a GPU has failed.
  [[nodiscard]] bool has_failed() const {
    const auto failed = [](const Channel& each) {
      return each.accelerator() != nullptr && each.accelerator()->failure();
    };
    return failed(channel()) || failed(*context().channel) || failed(outer_channel());
  }

  /// Once ranks have agreed on a step: sends all buckets on their way, each after `await(index)`.
  void exchange(FunctionRef<void(std::size_t)> await) {
    StepContext<T, D>& step = context();
    step.votes.open(step.device);
    if (across_) across_->open();
    const std::size_t buckets = step.plan.buckets().size();
    const bool overlapped = step.agreement.overlapped();
    if (!overlapped) step.agreement.take_attendance(channel(), {0, buckets});
    for (std::size_t index = 0; index < buckets; ++index) {
      await(index);
      if (overlapped) step.agreement.take_attendance(channel(), {index, index + 1});
      stage_.submit(index, overlapped);
      // A GPU that has all buckets at hand sums them in common launches.
      const bool forwards = overlapped || std::same_as<D, Host> || index + 1 == buckets;
      if (!across_ || !forwards) continue;
      stage_.drain();
      across_->forward(index + 1, overlapped);
    }
    if (overlapped) across_ ? across_->drain() : stage_.drain();
  }

  /// See `Stage::vote`. Afterwards the context has the verdict and the mean.
  bool vote(FunctionRef<void(double*)> hash_weights, FunctionRef<bool()> goes_on) {
    if (!across_) return stage_.vote(hash_weights, goes_on, context().inflow_limit.ceiling());
    if (!across_->vote(hash_weights, goes_on)) return false;
    across_->deliver();
    return true;
  }

  /// See `Stage::regroup`. It does not compress per host.
  GRADWIRE_COLD void regroup(const std::shared_ptr<Channel>& next) {
    const Traffic sent = traffic();
    stage_.regroup(next);
    earlier_ = {sent.bytes - channel().bytes_sent(), sent.messages - channel().messages_sent()};
  }

  /// What ranks must have in common, other than their tensors.
  [[nodiscard]] const Agreement& settings() const { return settings_; }

  /// The step has been applied.
  void commit(const Verdict& verdict) {
    if (commit_feedback_ != nullptr) commit_feedback_(across_ ? across_->context() : context(), verdict);
    ++context().applied_steps;
  }

  /// After `commit`: keeps values of a `run` of a bucket's tensor for a later step, if there is feedback.
  void add_to_residual(const D& worker, std::size_t index, const Member& member, Range run,
                       std::span<const float> values) const {
    across_ ? across_->add_to_residual(worker, member.slot, run.within(member.range), values)
            : context().add_to_residual(worker, index, run, values);
  }

  GRADWIRE_COLD void visit_state(StateVisitor visit) {
    visit(loose_state("step", std::span(&context().applied_steps, 1)));
    across_ ? across_->visit_state(visit) : visit_feedback(context(), visit);
  }

  /// The dense sums within a host do not count.
  [[nodiscard]] Traffic traffic() const {
    const Traffic among_all{earlier_.bytes + channel().bytes_sent(),
                            earlier_.messages + channel().messages_sent()};
    if (!across_) return among_all;
    return {among_all.bytes + outer_channel().bytes_sent(),
            among_all.messages + outer_channel().messages_sent()};
  }

  [[nodiscard]] StepContext<T, D>& context() { return stage_.context(); }
  [[nodiscard]] const StepContext<T, D>& context() const { return stage_.context(); }
  /// Of all ranks.
  [[nodiscard]] Channel& channel() const { return *context().world; }
  /// The one on which the codec's messages travel.
  [[nodiscard]] Channel& outer_channel() const { return across_ ? *across_->context().channel : channel(); }

 private:
  GRADWIRE_COLD static std::optional<HostGroups> hosts_for(const Channel& world, const TensorTable& table,
                                                           const Compression<T, D>& compression,
                                                           const SyncOptions& options) {
    if (!options.per_host || !world.spans_hosts() || !compression.compresses_any(table, options))
      return std::nullopt;
    HostGroups hosts(world);
    return hosts.size() > 1 ? std::optional(std::move(hosts)) : std::nullopt;
  }

  /// Returns whether all ranks are known to hold the same weights.
  GRADWIRE_COLD bool introduce(const AnyParameters& parameters, const Compression<T, D>& compression,
                               const SyncOptions& options, bool whole_matrices) {
    D& device = context().device;
    const CodecTraits& codec = compression.traits;
    settings_ = agreement_on_settings(D::name, dtype_of<T>(), codec, compression.sample_bytes, options);
    settings_.add("the optimizer",
                  whole_matrices ? "one that takes whole matrices" : "one that takes elements");
    const Introduction others(channel(), parameters, settings_, device.architecture(), options);
    if constexpr (std::same_as<D, Host>) {
      if (!others.same_processors) device = Host(common_isa(channel(), device.isa()));
      device.set_threads(others.threads);
    } else if (!others.same_processors) {
      compare_architectures(channel(), device.architecture());
    }
    if (codec.rounds > 0 && !compression.compresses_any(parameters.table(), options))
      channel().warn_once(
          text(codec.description, " has no matrix that is large enough to compress. Give add the shapes."));
    return others.same_weights;
  }

  std::optional<HostGroups> hosts_;  ///< If it compresses per host.
  Stage<T, D> stage_;
  std::unique_ptr<OuterStage<T, D>> across_;
  decltype(Compression<T, D>::commit) commit_feedback_;
  Agreement settings_;
  Traffic earlier_;  ///< What it has sent in all, less what its present channel has.
};

}  // namespace gradwire::detail
