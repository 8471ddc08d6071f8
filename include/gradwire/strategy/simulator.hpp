#pragma once

#include <cstdint>
#include <memory>
#include <utility>

#include "gradwire/strategy/parameter_server.hpp"
#include "gradwire/strategy/server/simulation.hpp"

namespace gradwire {

/// Plays all workers of a `ParameterServer` on one rank, through the same code, and the same way every time.
/// The tensors hold the weights of the worker whose gradient is due next. `step` pushes that gradient, and
/// moves on.
template <Backend B, class C, Optimizer O, Real T = float, Device D = Host>
  requires Codec<C, Host>
class Simulator {
 public:
  /// `world` has one rank, and must outlive it. The seed of `sync` also decides the step times.
  Simulator(B& world, Parameters<T, D>& parameters, const C& codec, O optimizer,
            const SimulationOptions& simulation, const ServerOptions& options = {},
            const SyncOptions& sync = {})
      : world_(&world),
        parameters_(parameters),
        guard_(*parameters.table(), parameters.device()),
        traces_(parameters),
        optimizer_(optimizer) {
    if (world.size() != 1)
      throw InvalidArgument(
          detail::text("a Simulator plays all workers on one rank, and got ", world.size(), "."));
    simulation_ = std::make_unique<detail::Simulation<T>>(
        parameters, optimizer_.config("Simulator", options, sync, codec), simulation,
        std::make_unique<detail::ServerOptimizerOf<T, O>>(std::move(optimizer)));
  }

  /// Call it after backward. A step without samples is no worker's, and does nothing.
  StepResult step(const StepOptions& options = {}) {
    guard_.check(*parameters_.table(), parameters_.device());
    stopping_ = options.stop;
    if (options.samples == 0) return {};
    simulation_->take_writes(!settled_);
    optimizer_.prepare(simulation_->pusher(), options);
    settled_ = false;
    const StepResult result = simulation_->push();
    traces_.conclude(options, result);
    return result;
  }

  /// Whose weights the tensors hold.
  [[nodiscard]] int worker() const { return simulation_->worker(); }
  /// Of the last push, in mean step times.
  [[nodiscard]] double time() const { return simulation_->time(); }

  /// The tensors hold the server's weights from now on, until `unsettle`. Neither changes the run.
  void settle() {
    simulation_->take_writes(false);
    simulation_->show_centre();
    settled_ = true;
  }
  void unsettle() {
    simulation_->take_writes(false);
    simulation_->show_worker();
    settled_ = false;
  }
  [[nodiscard]] bool settled() const { return settled_; }

  [[nodiscard]] O& optimizer() { return optimizer_.settings; }
  /// Gives the server and all workers the tensors' weights.
  void broadcast_weights() { simulation_->publish(); }

  /// The server's state, and each worker's weights, clock and push.
  void visit_state(StateVisitor visit) {
    simulation_->take_writes(false);
    simulation_->visit_state(visit, optimizer_.layout());
    optimizer_.visit_state(visit, simulation_->config());
    if (!settled_) simulation_->show_worker();
  }

  /// The gradients that were pushed, through every resume.
  [[nodiscard]] std::int64_t steps() const { return simulation_->steps(); }

  [[nodiscard]] bool stopping() const { return stopping_; }
  [[nodiscard]] const Parameters<T, D>& parameters() const { return parameters_; }
  [[nodiscard]] B& world() const { return *world_; }
  /// What all workers together would have sent and got.
  [[nodiscard]] std::uint64_t bytes_sent() const { return simulation_->bytes(); }

  // For gradwire's own use.
  void peek(detail::FunctionRef<void()> use) {
    if (settled_) return use();
    simulation_->take_writes(true);
    settle();
    use();
    unsettle();
  }
  void visit_own_state(StateVisitor visit) { simulation_->pusher().visit_state(visit); }

 private:
  B* world_;
  Parameters<T, D> parameters_;
  detail::TableGuard guard_;
  detail::StepTraces traces_;
  detail::RemoteOptimizer<O, T> optimizer_;
  std::unique_ptr<detail::Simulation<T>> simulation_;
  bool settled_ = false, stopping_ = false;
};

}  // namespace gradwire
