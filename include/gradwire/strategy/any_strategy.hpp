#pragma once

#include <concepts>
#include <cstdint>
#include <memory>
#include <utility>

#include "gradwire/optim/any_optimizer.hpp"
#include "gradwire/strategy/strategy.hpp"

namespace gradwire {
namespace detail {

template <class S, class T, class D>
concept ErasableStrategy = Strategy<S> && std::move_constructible<S> && requires(S strategy) {
  { strategy.optimizer() } -> std::same_as<BasicAnyOptimizer<T, D>&>;
  { strategy.parameters() } -> std::convertible_to<const Parameters<T, D>&>;
  { strategy.bytes_sent() } -> std::convertible_to<std::uint64_t>;
  strategy.broadcast_weights();
};

template <class S>
concept MayServe = requires(S strategy) {
  strategy.serve();
  { strategy.is_server() } -> std::convertible_to<bool>;
};

template <class S, class O>
concept HasOuter = requires(S strategy) {
  { strategy.outer_optimizer() } -> std::same_as<O&>;
};

template <class S>
concept ErasedStrategy = requires(S strategy) {
  { strategy.steering() } -> std::same_as<Steering&>;
};

}  // namespace detail

/// A strategy chosen at run time, at one indirect call per step. It takes over any whose optimizer is an
/// `AnyOptimizer`. Where that one lacks a member, this one's does nothing, but `begin`,
/// `set_samples`, `steps` and `serve` throw.
template <Real T, Device D>
class BasicAnyStrategy {
 public:
  template <class S>
    requires(!std::same_as<S, BasicAnyStrategy> && detail::ErasableStrategy<S, T, D>)
  BasicAnyStrategy(S strategy) : held_(std::make_unique<Holder<S>>(std::move(strategy))) {}

  [[nodiscard]] bool is_server() const { return held_->is_server(); }
  void serve() { held_->serve(); }

  void begin(const StepOptions& options = {}) { steering().begin(options); }
  void set_samples(Count samples) { steering().set_samples(samples); }
  void ready(Slot slot) { steering().ready(slot); }
  StepResult step(const StepOptions& options = {}) { return steering().step(options); }
  StepResult flush() { return steering().flush(); }

  void settle() { held_->show_common(true); }
  void unsettle() { held_->show_common(false); }
  [[nodiscard]] bool settled() const { return held_->settled(); }

  [[nodiscard]] BasicAnyOptimizer<T, D>& optimizer() { return held_->optimizer(); }
  /// Null unless it has one that is an `AnyOptimizer`.
  [[nodiscard]] BasicAnyOptimizer<T, D>* outer_optimizer() { return held_->outer_optimizer(); }
  void broadcast_weights() { held_->broadcast_weights(); }
  void visit_state(StateVisitor visit) { steering().replica().visit_state(visit); }

  [[nodiscard]] std::int64_t steps() const { return steering().steps(); }
  [[nodiscard]] bool stopping() const { return steering().stopping(); }
  [[nodiscard]] const Parameters<T, D>& parameters() const { return held_->parameters(); }
  [[nodiscard]] AnyBackend& world() const { return held_->world(); }
  [[nodiscard]] std::uint64_t bytes_sent() const { return held_->bytes_sent(); }

  /// For gradwire's own use.
  [[nodiscard]] detail::Steering& steering() const { return held_->steering(); }

 private:
  struct Interface {
    virtual ~Interface() = default;
    virtual detail::Steering& steering() = 0;
    virtual bool is_server() = 0;
    virtual void serve() = 0;
    virtual void show_common(bool on) = 0;
    virtual bool settled() = 0;
    virtual BasicAnyOptimizer<T, D>& optimizer() = 0;
    virtual BasicAnyOptimizer<T, D>* outer_optimizer() = 0;
    virtual void broadcast_weights() = 0;
    virtual const Parameters<T, D>& parameters() = 0;
    virtual AnyBackend& world() = 0;
    virtual std::uint64_t bytes_sent() = 0;
  };

  template <Strategy S>
  struct Holder final : Interface {
    explicit Holder(S given) : strategy(std::move(given)), erased(strategy) {}

    detail::Steering& steering() override { return erased; }
    bool is_server() override {
      if constexpr (detail::MayServe<S>) {
        return strategy.is_server();
      } else {
        return false;
      }
    }
    void serve() override {
      if constexpr (detail::MayServe<S>) {
        strategy.serve();
      } else {
        throw InvalidArgument("serve was called on a strategy that has no servers.");
      }
    }
    void show_common([[maybe_unused]] bool on) override {
      if constexpr (detail::Settles<S>) on ? strategy.settle() : strategy.unsettle();
    }
    bool settled() override {
      if constexpr (detail::Settles<S>) {
        return strategy.settled();
      } else {
        return true;
      }
    }
    BasicAnyOptimizer<T, D>& optimizer() override { return strategy.optimizer(); }
    BasicAnyOptimizer<T, D>* outer_optimizer() override {
      if constexpr (detail::HasOuter<S, BasicAnyOptimizer<T, D>>) {
        return &strategy.outer_optimizer();
      } else {
        return nullptr;
      }
    }
    void broadcast_weights() override { strategy.broadcast_weights(); }
    const Parameters<T, D>& parameters() override { return strategy.parameters(); }
    AnyBackend& world() override { return strategy.world(); }
    std::uint64_t bytes_sent() override { return strategy.bytes_sent(); }

    S strategy;
    detail::SteeringOf<S> erased;
  };

  std::unique_ptr<Interface> held_;
};

using AnyStrategy = BasicAnyStrategy<float, Host>;

}  // namespace gradwire
