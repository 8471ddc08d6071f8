#pragma once

#include <concepts>
#include <cstdint>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "gradwire/comm/backend.hpp"
#include "gradwire/optim/knobs.hpp"
#include "gradwire/step/any_parameters.hpp"
#include "gradwire/step/options.hpp"

namespace gradwire {
namespace detail {

class RemoteConnection;

/// What `save` and `load` take: a sync, a strategy or a `Trainer`.
template <class S>
concept HoldsReplica = Stateful<S> && requires(S& holder) {
  { holder.world() } -> std::convertible_to<AnyBackend&>;
  { holder.parameters() } -> std::convertible_to<AnyParameters>;
};

}  // namespace detail

/// A strategy turns this rank's gradients into new weights, together with the other ranks of its world.
/// docs/policies.md lists the optional members that it may have.
template <class S>
concept Strategy = detail::HoldsReplica<S> && requires(S strategy, StepOptions options) {
  { strategy.step(options) } -> std::same_as<StepResult>;
  { strategy.stopping() } -> std::same_as<bool>;
  strategy.optimizer().lr = 1.0f;
};

namespace detail {

template <class S>
concept Settles = requires(S& s) {
  s.settle();
  s.unsettle();
  { s.settled() } -> std::convertible_to<bool>;
};
template <class S>
concept IsRun = requires(S& s, std::vector<std::string> keys) { s.note_load(keys); };
template <class S>
concept HasKnobs = Strategy<S> && requires(S& s) { set_knobs(s.optimizer(), knobs_of(s.optimizer())); };
template <class S>
concept Overlaps = Strategy<S> && requires(S& s, StepOptions options, Slot slot) {
  s.begin(options);
  s.ready(slot);
};
template <class S>
concept Flushes = Strategy<S> && requires(S& s) { s.flush(); };
template <class S>
concept HasServers = requires(S& s) {
  { s.servers() } -> std::same_as<RemoteConnection*>;
};
template <class S>
concept MayServe = requires(S& s) {
  s.serve();
  { s.is_server() } -> std::convertible_to<bool>;
};

/// A strategy, a sync or a `Trainer` without its type. Checkpoints, the training loop and `AnyStrategy` all
/// work through this interface.
class StrategyInterface {
 public:
  virtual ~StrategyInterface() = default;

  virtual AnyBackend& world() = 0;
  virtual void visit_state(StateVisitor visit) = 0;
  /// Visits only the state that this rank holds itself, without asking the servers for theirs.
  virtual void visit_own_state(StateVisitor visit) = 0;
  virtual bool is_trainer() = 0;
  /// Tells a `Trainer` the keys of a loaded checkpoint that nobody has asked for.
  virtual void note_load(const std::vector<std::string>& unused) = 0;

  /// Whether all ranks get the same result from each step, so that there is nothing to settle.
  virtual bool in_lock_step() = 0;
  virtual void settle() = 0;
  virtual void unsettle() = 0;
  virtual bool settled() = 0;
  /// Calls `use` while the tensors hold the current common weights, unless that would need other ranks.
  virtual void peek(FunctionRef<void()> use) = 0;
  virtual void broadcast_weights() = 0;

  virtual Knobs knobs() = 0;
  virtual void set_knobs(const Knobs& knobs) = 0;
  /// Returns the address of the optimizer, whose type the caller must know.
  virtual void* optimizer() = 0;
  /// Returns the address of an outer optimizer that has the type of the inner one, or null.
  virtual void* outer_optimizer() = 0;

  virtual void begin(const StepOptions& options) = 0;
  virtual void set_samples(Count samples) = 0;
  virtual void ready(Slot slot) = 0;
  virtual StepResult step(const StepOptions& options) = 0;
  virtual bool flushes() = 0;
  virtual StepResult flush() = 0;
  virtual std::int64_t steps() = 0;
  virtual std::uint64_t bytes_sent() = 0;
  /// The number of hosts if it compresses once per host, and otherwise 0.
  virtual int compressing_hosts() = 0;
  virtual bool stopping() = 0;
  /// Withdraws a request to stop that the other ranks have not yet heard of.
  virtual void forget_stop() = 0;

  /// If rounds end by the clock: what `steps` advances by at each average, or 0 in a warm-up.
  virtual std::optional<std::int64_t> steps_per_timed_round() = 0;
  /// The averages in a row that share a step with all tensors.
  virtual std::int64_t fragments() = 0;
  /// In the handler of a `LeftBehind`: joins the swarm again.
  virtual void rejoin() = 0;

  virtual bool is_server() = 0;
  virtual void serve() = 0;
  /// Returns this worker's connection to its servers, or null for a strategy without servers.
  virtual RemoteConnection* servers() = 0;
};

/// Implements `StrategyInterface`, with a default for each member that the held type lacks. `Held` is the
/// type itself to own the object, or a reference to borrow it.
template <class Held>
class StrategyAdapter final : public StrategyInterface {
  using S = std::remove_reference_t<Held>;

 public:
  explicit StrategyAdapter(Held&& held) : held_(std::forward<Held>(held)) {}

  AnyBackend& world() override { return held_.world(); }
  void visit_state(StateVisitor visit) override {
    held_.visit_state(visit);
    if constexpr (IsRun<S>) held_.visit_records(visit);
  }
  void visit_own_state(StateVisitor visit) override {
    if constexpr (requires(S& s, StateVisitor v) { s.visit_own_state(v); }) {
      held_.visit_own_state(visit);
    } else {
      held_.visit_state(visit);
    }
  }
  bool is_trainer() override { return IsRun<S>; }
  void note_load([[maybe_unused]] const std::vector<std::string>& unused) override {
    if constexpr (IsRun<S>) held_.note_load(unused);
  }

  bool in_lock_step() override { return !Settles<S>; }
  void settle() override {
    if constexpr (Settles<S>) held_.settle();
  }
  void unsettle() override {
    if constexpr (Settles<S>) held_.unsettle();
  }
  bool settled() override {
    bool result = true;
    if constexpr (Settles<S>) result = held_.settled();
    return result;
  }
  void peek(FunctionRef<void()> use) override {
    if constexpr (requires(S& s, FunctionRef<void()> f) { s.peek(f); }) {
      held_.peek(use);
    } else if (settled()) {
      use();
    }
  }
  void broadcast_weights() override {
    if constexpr (requires(S& s) { s.broadcast_weights(); }) held_.broadcast_weights();
  }

  Knobs knobs() override {
    Knobs result;
    if constexpr (HasKnobs<S>) result = knobs_of(held_.optimizer());
    return result;
  }
  void set_knobs([[maybe_unused]] const Knobs& knobs) override {
    if constexpr (HasKnobs<S>) detail::set_knobs(held_.optimizer(), knobs);
  }
  void* optimizer() override {
    void* result = nullptr;
    if constexpr (HasKnobs<S>) result = &held_.optimizer();
    return result;
  }
  void* outer_optimizer() override {
    void* result = nullptr;
    if constexpr (requires(S& s) { &s.outer_optimizer() == &s.optimizer(); })
      result = &held_.outer_optimizer();
    return result;
  }

  void begin([[maybe_unused]] const StepOptions& options) override {
    if constexpr (Overlaps<S>) {
      held_.begin(options);
    } else {
      throw InvalidArgument("this strategy cannot overlap with backward: it has no begin and ready.");
    }
  }
  void set_samples([[maybe_unused]] Count samples) override {
    if constexpr (requires(S& s) { s.set_samples(Count(1)); }) {
      held_.set_samples(samples);
    } else {
      throw InvalidArgument(
          "this strategy cannot take a batch's count under overlap: it has no set_samples.");
    }
  }
  void ready([[maybe_unused]] Slot slot) override {
    if constexpr (Overlaps<S>) held_.ready(slot);
  }
  StepResult step([[maybe_unused]] const StepOptions& options) override {
    StepResult result;
    if constexpr (Strategy<S>) result = held_.step(options);
    return result;
  }
  bool flushes() override { return Flushes<S>; }
  StepResult flush() override {
    StepResult result;
    if constexpr (Flushes<S>) result = held_.flush();
    return result;
  }
  std::int64_t steps() override {
    if constexpr (requires(S& s) { static_cast<std::int64_t>(s.steps()); }) {
      return static_cast<std::int64_t>(held_.steps());
    } else {
      throw InvalidArgument("steps was called on a strategy that does not count them.");
    }
  }
  std::uint64_t bytes_sent() override {
    std::uint64_t result = 0;
    if constexpr (requires(S& s) { static_cast<std::uint64_t>(s.bytes_sent()); })
      result = static_cast<std::uint64_t>(held_.bytes_sent());
    return result;
  }
  int compressing_hosts() override {
    int result = 0;
    if constexpr (requires(S& s) { s.compressing_hosts(); }) result = held_.compressing_hosts();
    return result;
  }
  bool stopping() override {
    bool result = false;
    if constexpr (Strategy<S>) result = held_.stopping();
    return result;
  }
  void forget_stop() override {
    if constexpr (requires(S& s) { s.forget_stop(); }) held_.forget_stop();
  }

  std::optional<std::int64_t> steps_per_timed_round() override {
    std::optional<std::int64_t> result;
    if constexpr (requires(S& s) { s.steps_per_timed_round(); }) result = held_.steps_per_timed_round();
    return result;
  }
  std::int64_t fragments() override {
    std::int64_t result = 1;
    if constexpr (requires(S& s) { s.fragments_in_use(); }) result = held_.fragments_in_use();
    return result;
  }
  void rejoin() override {
    if constexpr (requires { typename S::Trainee; } &&
                  MayBeSwarm<std::remove_cvref_t<decltype(held_.world())>>) {
      typename S::Trainee trainee(held_);
      held_.world().swarm()->rejoin(trainee, true);
    } else {
      throw;
    }
  }

  bool is_server() override {
    bool result = false;
    if constexpr (MayServe<S>) result = held_.is_server();
    return result;
  }
  void serve() override {
    if constexpr (MayServe<S>) {
      held_.serve();
    } else {
      throw InvalidArgument("serve was called on a strategy that has no servers.");
    }
  }
  RemoteConnection* servers() override {
    RemoteConnection* result = nullptr;
    if constexpr (HasServers<S>) result = held_.servers();
    return result;
  }

 private:
  Held held_;
};

}  // namespace detail
}  // namespace gradwire
