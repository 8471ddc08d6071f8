#pragma once

#include <concepts>
#include <cstdint>
#include <memory>
#include <utility>

#include "gradwire/optim/changed_settings.hpp"
#include "gradwire/step/mean_record.hpp"
#include "gradwire/step/owned_weights.hpp"

namespace gradwire {
namespace detail {

/// Marks a `DataParallel` that is a part of another strategy.
struct Inner {};

}  // namespace detail

/// Synchronous data parallelism: the exchange of gradients and the optimizer's update as one step, after
/// which all ranks hold the same bits.
template <Backend B, class C, Optimizer O, Real T = float, Device D = Host>
  requires Codec<C, D>
class DataParallel {
 public:
  /// All ranks call this together. It copies rank 0's weights and buffers to all, and a newcomer to a `Swarm`
  /// gets the run's. `world` must outlive it.
  DataParallel(B& world, Parameters<T, D>& parameters, const C& codec, O optimizer,
               const SyncOptions& options = {})
      : DataParallel(detail::Inner{}, world, parameters, codec, std::move(optimizer), options) {
    if constexpr (detail::MayBeSwarm<B>) {
      Trainee trainee(*this);
      if (world.swarm() && pipeline_->seat().enrol(trainee) && options.broadcast) broadcast(true);
    }
  }

  /// For gradwire's own use.
  DataParallel(detail::Inner /*tag*/, B& world, Parameters<T, D>& parameters, const C& codec, O optimizer,
               const SyncOptions& options)
      : world_(&world),
        parameters_(parameters),
        optimizer_(checked(std::move(optimizer), detail::traits_of(codec))),
        changes_(optimizer_),
        pipeline_(std::make_unique<detail::Pipeline<T, D>>(
            "DataParallel", world, parameters, detail::Compression<T, D>(codec),
            options.shard.value_or(true) ? detail::Ownership::sharded : detail::Ownership::gathered, options,
            detail::updater(optimizer_).layout().takes_matrices)),
        owned_(*pipeline_, detail::updater(optimizer_).layout(), options.master_weights) {
    [[maybe_unused]] const std::uint64_t products =
        detail::probe_matrix_optimizer(pipeline_->context(), optimizer_);
    if constexpr (detail::MayBeSwarm<B>) {
      if (swarm() != nullptr)
        pipeline_->seat().settings.add(
            detail::agreement_on_optimizer<T>("the optimizer", optimizer_, products));
    }
  }

  /// Optional, before backward: the exchange then runs on a thread, as `ready` releases the gradients. The
  /// bits are the same. `step` ends the step, and needs no `options` again, though it may still skip.
  void begin(const StepOptions& options = {}) {
    wait();
    detail::step_in<B>(*this, options, [&, this](const StepOptions& /*after*/, detail::Trainee* trainee) {
      pipeline_->begin(options, trainee);
    });
  }

  /// Changes the samples that `begin` was told, until the first `ready`.
  void set_samples(Count samples) { pipeline_->set_samples(samples); }

  /// Says that a gradient is final and free to be overwritten. Any thread may call it, in any order. Tensors
  /// that nobody names are ready at `step`. Without `begin`, it does nothing.
  void ready(Slot slot) { pipeline_->ready(slot); }

  /// Call it after backward. The gradients are scratch afterwards. A step that is not applied changes no
  /// weight and no state, and rolls the buffers back. On a GPU it waits for the verdict alone, while the
  /// update runs on.
  StepResult step(const StepOptions& options = {}) {
    queue_step(options);
    return wait();
  }

  /// The same step, with the same bits, but it does not wait for the verdict. It waits for that of the step
  /// before, on which step counts and residuals depend, so the host runs at most one step ahead.
  void queue_step(const StepOptions& options = {}) {
    detail::step_in<B>(*this, options, [this](const StepOptions& own, detail::Trainee* trainee) {
      queue_step(
          own, optimizer_, [](detail::StepContext<T, D>& /*step*/) {}, trainee);
    });
  }

  /// For gradwire's own use. It steps with a copy of `optimizer()`, and shows `inspect` the mean before the
  /// update.
  void queue_step(const StepOptions& options, const O& optimizer,
                  detail::FunctionRef<void(detail::StepContext<T, D>&)> inspect,
                  detail::Trainee* trainee = nullptr) {
    wait();
    const auto& updater = detail::updater(optimizer);
    updater.validate();
    changes_.require_restored(optimizer);
    detail::OptimizerPrint print;  // A rank alone has nobody to compare it with.
    if (swarm() != nullptr || world_->size() > 1)
      print = {detail::fingerprint<T>(optimizer, host_isa()), static_cast<float>(optimizer.lr)};
    const detail::Layout layout = updater.layout();
    owned_.provide_states(layout);
    const auto follow = [&, this](const detail::Verdict* verdict) {
      inspect(pipeline_->context());
      update(optimizer, layout, verdict, false);
    };
    pipeline_->start(options, print, follow, trainee);
    if constexpr (detail::MayBeSwarm<B>) {
      if (swarm() != nullptr && swarm()->wants_records() && wait().applied)
        swarm()->record(record_of_step(optimizer));
    }
  }

  /// The result of the last step, once its verdict is known.
  StepResult wait() {
    if (pipeline_->finish()) owned_.count_applied_step();
    return pipeline_->result();
  }

  /// Any setting may change between steps, in the same way on every rank.
  [[nodiscard]] O& optimizer() { return optimizer_; }
  [[nodiscard]] const O& optimizer() const { return optimizer_; }

  /// From now on, all ranks skip a step if `rule` says so on any of them. It costs each step a flight, and on
  /// a GPU a wait before the update. An empty rule ends that.
  void skip_if(SkipRule rule) { pipeline_->skip_if(std::move(rule)); }

  /// Copies rank 0's weights and buffers to all ranks, as after a change that only rank 0 has made.
  void broadcast_weights() { broadcast(false); }

  /// Calls `visit(const State&)` on each piece of this rank's state.
  void visit_state(StateVisitor visit) {
    wait();
    pipeline_->visit_state(visit);
    owned_.visit_state(visit, detail::updater(optimizer_).layout());
    detail::visit_settings(optimizer_, visit);
    changes_.visit_state(optimizer_, visit);
  }

  /// The steps that were applied, through every resume. It is the same on all ranks.
  [[nodiscard]] std::int64_t steps() const { return pipeline_->steps(); }

  /// Whether any rank gave `stop` to the last step.
  [[nodiscard]] bool stopping() const { return pipeline_->stopping(); }
  [[nodiscard]] const Parameters<T, D>& parameters() const { return parameters_; }
  [[nodiscard]] B& world() const { return *world_; }
  /// By this rank, since construction.
  [[nodiscard]] std::uint64_t bytes_sent() const { return pipeline_->traffic().bytes; }
  [[nodiscard]] std::uint64_t messages_sent() const { return pipeline_->traffic().messages; }

  /// For gradwire's own use.
  [[nodiscard]] detail::Pipeline<T, D>& pipeline() const { return *pipeline_; }
  [[nodiscard]] int compressing_hosts() const { return pipeline_->context().host_part.hosts; }
  using Trainee = detail::SyncTrainee<DataParallel>;

  /// Makes the update of a step that the members of a swarm have made.
  GRADWIRE_COLD void replay(detail::Packet& record) {
    O optimizer = optimizer_;
    detail::set_knobs(optimizer, record.take<detail::Knobs>());
    const detail::Layout layout = detail::updater(optimizer).layout();
    owned_.provide_states(layout);
    if (layout.layerwise) pipeline_->device().upload(record.take_bytes(), owned_.norms());
    pipeline_->replay(
        [&, this] { detail::replay_mean(pipeline_->context(), record); },
        [&, this](const detail::Verdict* verdict) { update(optimizer, layout, verdict, true); });
    owned_.count_applied_step();
  }

 private:
  static constexpr bool may_take_matrices = detail::MayTakeMatrices<O>;
  static constexpr bool may_measure = may_take_matrices || detail::Layerwise<O>;

  static O checked(O optimizer, const detail::CodecTraits& codec) {
    detail::updater(optimizer).validate();
    if (codec.adds_momentum()) detail::require_no_second_momentum<T>(optimizer, "Dgc");
    return optimizer;
  }

  [[nodiscard]] detail::ChangingWorld* swarm() const {
    return detail::MayBeSwarm<B> ? world_->swarm().get() : nullptr;
  }

  void update(const O& optimizer, const detail::Layout& layout, const detail::Verdict* verdict,
              bool has_norms) {
    const auto& updater = detail::updater(optimizer);
    const auto run = [&](const D& worker, const detail::UpdateJob<T>& job) { updater.update(worker, job); };
    owned_.template advance<may_measure, may_take_matrices>(
        {run, layout, verdict, detail::MatrixUpdateOf<O>{optimizer}, has_norms});
  }

  void broadcast(bool founders) {
    wait();
    pipeline_->broadcast_weights(founders);
    owned_.broadcast_masters();
  }

  GRADWIRE_COLD detail::Packet record_of_step(const O& optimizer) {
    detail::Packet record;
    record.put(detail::knobs_of(optimizer));
    if (detail::updater(optimizer).layout().layerwise)
      pipeline_->device().download(owned_.norms(), record.put_room(owned_.norms().size()));
    detail::record_mean(pipeline_->context(), record);
    return record;
  }

  [[nodiscard]] Isa host_isa() const {
    if constexpr (std::same_as<D, Host>) {
      return pipeline_->device().isa();
    } else {
      return Isa::portable;
    }
  }

  B* world_;
  Parameters<T, D> parameters_;
  O optimizer_;
  detail::ChangedSettings<O, T> changes_;
  std::unique_ptr<detail::Pipeline<T, D>> pipeline_;
  detail::OwnedWeights<T, D> owned_;
};

}  // namespace gradwire
