#pragma once

#include <memory>
#include <utility>

#include "gradwire/strategy/parameter_server.hpp"
#include "gradwire/strategy/server/simulation.hpp"

namespace gradwire {

/// Simulates all workers of a `ParameterServer` on one rank, through the same code and repeatably. The
/// tensors hold the weights of the worker whose gradient is due next. `step` pushes that gradient, and moves
/// on to the next worker.
template <Backend B, class C, Optimizer O, Real T = float, Device D = Host>
  requires Codec<C, Host>
class Simulator : public detail::Simulation<T> {
 public:
  /// `world` has one rank, and must outlive the simulator. The seed of `sync` also decides the step times.
  Simulator(B& world, Parameters<T, D>& parameters, const C& codec, O optimizer,
            const SimulationOptions& simulation, const ServerOptions& options = {},
            const SyncOptions& sync = {})
      : detail::Simulation<T>(world, parameters,
                              detail::config_for<T>("Simulator", optimizer, options, sync, codec), simulation,
                              std::make_unique<detail::ServerOptimizerOf<T, O>>(optimizer)),
        world_(&world),
        parameters_(parameters),
        guard_(*parameters.table(), parameters.device()),
        traces_(parameters),
        optimizer_(std::move(optimizer)) {}

  /// Call it after backward. A step without samples belongs to no worker, and does nothing.
  StepResult step(const StepOptions& options = {}) {
    guard_.check(*parameters_.table(), parameters_.device());
    stopping_ = options.stop;
    if (options.samples == 0) return {};
    const StepResult result =
        this->push([&](detail::Pusher<T>& pusher) { optimizer_.prepare(pusher, options); });
    traces_.conclude(options, result);
    return result;
  }

  /// Visits the server's state, and each worker's weights, clock and waiting push.
  void visit_state(StateVisitor visit) {
    this->visit_simulation(visit, optimizer_.layout());
    optimizer_.visit_state(visit, this->config());
  }

  [[nodiscard]] O& optimizer() { return optimizer_.settings; }
  [[nodiscard]] bool stopping() const { return stopping_; }
  [[nodiscard]] const Parameters<T, D>& parameters() const { return parameters_; }
  [[nodiscard]] B& world() const { return *world_; }

 private:
  B* world_;
  Parameters<T, D> parameters_;
  detail::TableGuard guard_;
  detail::StepTraces traces_;
  detail::RemoteOptimizer<O, T> optimizer_;
  bool stopping_ = false;
};

}  // namespace gradwire
