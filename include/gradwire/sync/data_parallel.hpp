#pragma once

#include <concepts>
#include <cstdint>
#include <utility>

#include "gradwire/sync/owned_weights.hpp"

namespace gradwire {

/// Synchronous data parallelism: the exchange of gradients and the optimizer's update as one step, after
/// which all ranks hold the same bits.
template <Backend B, class C, Optimizer O, Real T = float, Device D = Host>
  requires Codec<C, D>
class DataParallel {
 public:
  /// All ranks call this together. It copies rank 0's weights and buffers to all. `world` must outlive it.
  DataParallel(B& world, Parameters<T, D>& parameters, const C& codec, O optimizer,
               const SyncOptions& options = {})
      : world_(&world),
        optimizer_(checked(std::move(optimizer))),
        pipeline_("DataParallel", world, parameters, {codec, world.size()}, detail::Ownership::sharded,
                  options),
        owned_(pipeline_) {
    owned_.provide_states(pipeline_.device(), detail::updater(optimizer_).state_names());
  }

  /// Call it after backward. The gradients are scratch afterwards. A step that is not applied changes no
  /// weight and no state. On a GPU it waits for the verdict alone, while the update runs on.
  StepResult step(const StepOptions& options = {}) {
    queue_step(options);
    return wait();
  }

  /// The same step, with the same bits, but it does not wait for the verdict. It waits for that of the step
  /// before, on which step counts and residuals depend, so the host runs at most one step ahead.
  void queue_step(const StepOptions& options = {}) {
    wait();
    const auto& updater = detail::updater(optimizer_);
    updater.validate();
    const detail::OptimizerPrint print{detail::fingerprint<T>(optimizer_, host_isa()),
                                       static_cast<float>(optimizer_.lr)};
    owned_.provide_states(pipeline_.device(), updater.state_names());
    pipeline_.start(options, print, [&](const detail::Verdict* verdict) {
      updater.update(pipeline_.device(), owned_.next_job(pipeline_, updater.state_names().size(), verdict));
      owned_.publish(pipeline_);
    });
  }

  /// The result of the last step, once its verdict is known.
  StepResult wait() {
    if (pipeline_.finish()) owned_.count_applied_step(pipeline_);
    return pipeline_.result();
  }

  /// Any setting may change between steps, in the same way on every rank.
  [[nodiscard]] O& optimizer() { return optimizer_; }
  [[nodiscard]] const O& optimizer() const { return optimizer_; }

  /// Copies rank 0's weights and buffers to all ranks. Call it after changing them.
  void broadcast_weights() {
    wait();
    pipeline_.broadcast_weights();
    owned_.refresh_masters(pipeline_);
  }

  /// Calls `visit(const State&)` on each piece of this rank's state.
  void visit_state(StateVisitor visit) {
    wait();
    pipeline_.visit_state(visit);
    owned_.visit_state(pipeline_, visit);
  }

  [[nodiscard]] B& world() const { return *world_; }
  /// By this rank, since construction.
  [[nodiscard]] std::uint64_t bytes_sent() const { return pipeline_.bytes_sent(); }

 private:
  static O checked(O optimizer) {
    detail::updater(optimizer).validate();
    return optimizer;
  }

  [[nodiscard]] Isa host_isa() const {
    if constexpr (std::same_as<D, Host>) {
      return pipeline_.device().isa();
    } else {
      return Isa::portable;
    }
  }

  B* world_;
  O optimizer_;
  detail::Pipeline<T, D> pipeline_;
  detail::OwnedWeights<T, D> owned_;
};

}  // namespace gradwire
