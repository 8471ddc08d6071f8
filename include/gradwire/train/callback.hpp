#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "gradwire/strategy/replica.hpp"
#include "gradwire/train/run_plan.hpp"
#include "gradwire/train/step_means.hpp"

namespace gradwire {

/// A `Trainer` as its callbacks see it. `save` and `load` take one.
class Run {
 public:
  virtual ~Run() = default;

  [[nodiscard]] virtual AnyBackend& world() const = 0;
  [[nodiscard]] virtual const Position& position() const = 0;
  [[nodiscard]] virtual Totals totals() const = 0;
  /// The number of epochs of the whole run, or -1 if only its steps are limited.
  [[nodiscard]] virtual std::int64_t epochs() const = 0;

  /// Ends the run on all ranks: at once between epochs, and otherwise after one more step, or within seconds
  /// where ranks step alone. Any one rank may call it, from any thread.
  virtual void stop() = 0;

  /// These three act on the strategy; see docs/strategies.md. A run is settled in `on_epoch`, in `on_end` and
  /// after `fit`.
  virtual void settle() = 0;
  virtual void unsettle() = 0;
  [[nodiscard]] virtual bool settled() const = 0;

  /// Visits the state of the strategy, the model, the loop and the callbacks.
  virtual void visit_state(StateVisitor visit) = 0;

  /// The model's tensors, for `save_weights` and `load_weights`.
  [[nodiscard]] virtual detail::AnyParameters parameters() const = 0;

  // For gradwire's own use.

  /// Calls `use` while the tensors hold the current common weights, unless that would need other ranks.
  virtual void peek(detail::FunctionRef<void()> use) = 0;
  /// Within `on_step`: the `means_over_ranks` of that step. Only the first callback that asks causes a
  /// message.
  virtual const detail::StepMeans& means_of(const StepReport& report) = 0;
  /// Visits the state whose length varies, which `visit_state` leaves out.
  virtual void visit_records(StateVisitor visit) = 0;
  /// Tells the run the keys of a loaded checkpoint that nobody has asked for.
  virtual void note_load(const std::vector<std::string>& unused) = 0;
};

/// A hook into a `Trainer`. Every rank has the same callbacks, so they may call collectives.
class Callback {
 public:
  virtual ~Callback() = default;

  /// Is called at the start of `fit`. The position's step is 0 unless the run is resumed.
  virtual void on_start(Run& /*run*/) {}
  virtual void on_step(Run& /*run*/, const StepReport& /*report*/) {}
  virtual void on_epoch(Run& /*run*/, const EpochReport& /*report*/) {}
  /// Is called when `fit` returns, also after a stop.
  virtual void on_end(Run& /*run*/) {}

  /// Whether `on_step` will call collectives at that step. Under a strategy with servers, the workers then
  /// pass a barrier first, where they learn if a worker is gone.
  [[nodiscard]] virtual bool talks_at(std::int64_t /*step*/) const { return false; }

  /// Visits what the callback needs in a checkpoint. A checkpoint that lacks this state leaves it unchanged.
  virtual void visit_state(StateVisitor /*visit*/) {}
  /// Whether the callback saves the run, and so must come after the callbacks that change the run's state.
  [[nodiscard]] virtual bool goes_last() const { return false; }

  /// For gradwire's own use: whether the callback is working on a thread of its own. The members of a swarm
  /// learn that of each other with every step or average, from its attendance.
  [[nodiscard]] virtual bool is_busy() const { return false; }
};

}  // namespace gradwire
