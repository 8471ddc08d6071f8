#pragma once

#include <string_view>

#include "gradwire/comm/agreement.hpp"
#include "gradwire/comm/changing_world.hpp"
#include "gradwire/step/any_parameters.hpp"
#include "gradwire/step/options.hpp"

namespace gradwire::detail {

/// A sync or a strategy, as a swarm sees it. It is borrowed for one call.
class Trainee {
 public:
  virtual ~Trainee() = default;

  virtual AnyParameters parameters() = 0;
  /// All that a newcomer must have in common with the members.
  virtual const Agreement& settings() = 0;
  /// Shows what a newcomer takes over. Pieces that are not the `same` on all may be a few steps old by then.
  virtual void visit(StateVisitor visit) = 0;

  /// Whether it can repeat a step from its record. If not, the members wait while a newcomer gets the state.
  virtual bool replays() = 0;
  virtual void replay(Packet& record) = 0;

  /// These two come before and after a newcomer gets the state.
  virtual void forget_run() = 0;
  virtual void enter_run() = 0;

  /// Takes over what a member that has left has bequeathed under that name.
  virtual void inherit(std::string_view name, Packet& estate) = 0;

 protected:
  /// A newcomer starts with no feedback of its own.
  static bool is_feedback(const State& state) {
    return state.spread == Spread::averaged && (state.name == "residual" || state.name.ends_with("velocity"));
  }

  void visit_tensors(StateVisitor visit, bool frozen_only) {
    const AnyParameters all = parameters();
    for (const Tensor& buffer : all.buffers()) visit({buffer.name, "buffer", 0, buffer.weights});
    for (const Tensor& tensor : all.tensors()) {
      if (tensor.options.frozen || !frozen_only) visit({tensor.name, "weights", 0, tensor.weights});
    }
  }
};

/// A `GradientSync` or a `DataParallel`.
template <class S>
class SyncTrainee final : public Trainee {
 public:
  explicit SyncTrainee(S& sync) : sync_(&sync) {}

  AnyParameters parameters() override { return sync_->parameters(); }
  const Agreement& settings() override { return sync_->pipeline().seat().settings; }

  void visit(StateVisitor visit) override {
    visit_tensors(visit, false);
    sync_->visit_state([&](const State& state) {
      if (!is_feedback(state)) visit(state);
    });
  }

  bool replays() override { return has_optimizer; }
  void replay([[maybe_unused]] Packet& record) override {
    if constexpr (has_optimizer) sync_->replay(record);
  }

  void forget_run() override { sync_->pipeline().seat().forget_run(); }
  void enter_run() override { parameters().table().note_rewrite(); }
  void inherit(std::string_view /*name*/, Packet& estate) override {
    sync_->pipeline().seat().inherit(estate);
  }

 private:
  static constexpr bool has_optimizer = requires(S& sync) { sync.optimizer(); };

  S* sync_;
};

/// Returns `step(options, trainee)`, where the trainee is null unless the world of `strategy` is a swarm. A
/// member that is left behind joins again, and then takes part in the run's next step, without its outdated
/// gradient.
template <class B, class S, class Step>
auto step_in([[maybe_unused]] S& strategy, StepOptions options, const Step& step) {
  if constexpr (MayBeSwarm<B>) {
    while (ChangingWorld* const swarm = strategy.world().swarm().get()) {
      typename S::Trainee trainee(strategy);
      try {
        return step(options, &trainee);
      } catch (const LeftBehind&) {
        swarm->rejoin(trainee);
        options.samples = 0;
      }
    }
  }
  return step(options, nullptr);
}

}  // namespace gradwire::detail
