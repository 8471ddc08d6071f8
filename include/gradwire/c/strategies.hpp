#pragma once

// The calls of the C interface that make and close strategies.

#include <concepts>
#include <memory>
#include <optional>
#include <string_view>
#include <utility>
#include <variant>

#include "gradwire/c/handles.hpp"
#include "gradwire/c/optimizers.hpp"
#include "gradwire/c/options.hpp"

namespace gradwire::detail::c {

/// `S` is a `GradientSync` or an `AnyStrategy`.
template <class S>
class StrategyHandle final : public gradwire_strategy {
 public:
  explicit StrategyHandle(S held) : held_(std::move(held)), replica_(held_) {}

  [[nodiscard]] const Replica& replica() const override { return replica_; }
  [[nodiscard]] bool has_optimizer() const override { return Strategy<S>; }
  [[nodiscard]] bool stopping() const override { return held_.stopping(); }

  void begin(const StepOptions& options) override { held_.begin(options); }
  void ready(Slot slot) override { held_.ready(slot); }
  StepResult step(const StepOptions& options) override {
    if constexpr (Strategy<S>) {
      return held_.step(options);
    } else {
      return held_.average(options);
    }
  }

  std::optional<Knobs> knobs([[maybe_unused]] bool outer) override {
    if constexpr (Strategy<S>) {
      if (const auto* optimizer = outer ? held_.outer_optimizer() : &held_.optimizer())
        return knobs_of(*optimizer);
    }
    return std::nullopt;
  }

  void set_knobs([[maybe_unused]] bool outer, [[maybe_unused]] const Knobs& knobs) override {
    if constexpr (Strategy<S>) {
      auto& optimizer = outer ? *held_.outer_optimizer() : held_.optimizer();
      auto changed = optimizer;
      detail::set_knobs(changed, knobs);
      changed.validate();
      optimizer = changed;
    }
  }

 private:
  S held_;
  Replica replica_;
};

/// Makes the strategies for one type and device from the strings of a call. Every string is checked before
/// the first message is sent.
template <Real T, Device D>
class StrategyFactory {
 public:
  using Made = std::unique_ptr<gradwire_strategy>;

  StrategyFactory(const Entry& call, AnyBackend& world, Parameters<T, D>& parameters, const char* options)
      : call_(call), world_(world), parameters_(parameters), options_(or_empty(options)) {}

  Made gradient_sync(const char* codec) {
    read_options(call_.name(), options_, sync_);
    GradientSync<AnyBackend, BasicAnyCodec<D>, T, D> sync(world_, parameters_, codec_of<D>(codec), sync_);
    return std::make_unique<StrategyHandle<decltype(sync)>>(std::move(sync));
  }

  Made data_parallel(const char* codec, const char* optimizer) {
    read_options(call_.name(), options_, sync_);
    return erased(DataParallel(world_, parameters_, codec_of<D>(codec), optimizer_of(optimizer), sync_));
  }

  Made local_sgd(const char* codec, const char* optimizer, const char* outer) {
    LocalOptions local;
    read_options(call_.name(), options_, local, sync_);
    return local_sgd(codec_of<D>(codec), optimizer, optimizer_of(outer != nullptr ? outer : "sgd:lr=1"),
                     local);
  }

  /// This is `DiLoCo` with erased types, so that it shares its code with `local_sgd`.
  Made diloco(const char* optimizer) {
    DiLoCoOptions options;
    read_options(call_.name(), options_, options, sync_);
    return local_sgd(TwoBit{}, optimizer, options.outer, options.local(parameters_.tensors()));
  }

  Made parameter_server(const char* codec, const char* optimizer) {
    ServerOptions server;
    read_options(call_.name(), options_, server, sync_);
    return erased(
        ParameterServer(world_, parameters_, codec_of<Host>(codec), optimizer_of(optimizer), server, sync_));
  }

  Made elastic_averaging(const char* codec, const char* optimizer) {
    ElasticOptions elastic;
    read_options(call_.name(), options_, elastic, sync_);
    return erased(ElasticAveraging(world_, parameters_, codec_of<Host>(codec), optimizer_of(optimizer),
                                   elastic, sync_));
  }

  Made simulator(const char* codec, const char* optimizer) {
    SimulationOptions simulation;
    ServerOptions server;
    read_options(call_.name(), options_, simulation, server, sync_);
    return erased(Simulator(world_, parameters_, codec_of<Host>(codec), optimizer_of(optimizer), simulation,
                            server, sync_));
  }

 private:
  template <Device On>
  [[nodiscard]] BasicAnyCodec<On> codec_of(const char* spec) const {
    return parse_codec<On>(call_.string(spec, "the codec"));
  }
  [[nodiscard]] BasicAnyOptimizer<T, D> optimizer_of(const char* spec) const {
    return parse_optimizer<T, D>(call_.string(spec, "the optimizer"));
  }

  Made local_sgd(const BasicAnyCodec<D>& codec, const char* optimizer, const BasicAnyOptimizer<T, D>& outer,
                 const LocalOptions& local) {
    return erased(LocalSgd(world_, parameters_, codec, optimizer_of(optimizer), outer, local, sync_));
  }

  /// A template, since nvcc fails on an implicit conversion from a class whose arguments are deduced.
  template <Strategy S>
  static Made erased(S strategy) {
    using Any = BasicAnyStrategy<T, D>;
    return std::make_unique<StrategyHandle<Any>>(Any(std::move(strategy)));
  }

  const Entry& call_;
  AnyBackend& world_;
  Parameters<T, D>& parameters_;
  std::string_view options_;
  SyncOptions sync_;
};

/// `choose` gets the `StrategyFactory` of these parameters, and returns one of its strategies.
template <class Choose>
gradwire_strategy* new_strategy(const Entry& call, gradwire_world* world, gradwire_parameters* parameters,
                                const char* options, const Choose& choose) {
  return call.make<gradwire_strategy>([&] {
    gradwire_world& owner = call.required(world, "the world");
    const auto make = [&](auto& typed) {
      return choose(StrategyFactory(call, owner.backend, typed, options));
    };
    std::unique_ptr<gradwire_strategy> made =
        std::visit(make, call.required(parameters, "the parameters").typed);
    made->workers = made->adopt(std::make_unique<gradwire_world>(made->replica().world));
    made->workers->share_gpu_of(owner);
    return owner.adopt(std::move(made));
  });
}

// NOLINTBEGIN(misc-definitions-in-headers): only the file with GRADWIRE_IMPLEMENTATION includes this
extern "C" {

gradwire_strategy* gradwire_gradient_sync(gradwire_world* world, gradwire_parameters* parameters,
                                          const char* codec, const char* options, gradwire_error* error) {
  return new_strategy({__func__, error}, world, parameters, options,
                      [&](auto make) { return make.gradient_sync(codec); });
}

gradwire_strategy* gradwire_data_parallel(gradwire_world* world, gradwire_parameters* parameters,
                                          const char* codec, const char* optimizer, const char* options,
                                          gradwire_error* error) {
  return new_strategy({__func__, error}, world, parameters, options,
                      [&](auto make) { return make.data_parallel(codec, optimizer); });
}

gradwire_strategy* gradwire_local_sgd(gradwire_world* world, gradwire_parameters* parameters,
                                      const char* codec, const char* optimizer, const char* outer,
                                      const char* options, gradwire_error* error) {
  return new_strategy({__func__, error}, world, parameters, options,
                      [&](auto make) { return make.local_sgd(codec, optimizer, outer); });
}

gradwire_strategy* gradwire_diloco(gradwire_world* world, gradwire_parameters* parameters,
                                   const char* optimizer, const char* options, gradwire_error* error) {
  return new_strategy({__func__, error}, world, parameters, options,
                      [&](auto make) { return make.diloco(optimizer); });
}

gradwire_strategy* gradwire_parameter_server(gradwire_world* world, gradwire_parameters* parameters,
                                             const char* codec, const char* optimizer, const char* options,
                                             gradwire_error* error) {
  return new_strategy({__func__, error}, world, parameters, options,
                      [&](auto make) { return make.parameter_server(codec, optimizer); });
}

gradwire_strategy* gradwire_elastic_averaging(gradwire_world* world, gradwire_parameters* parameters,
                                              const char* codec, const char* optimizer, const char* options,
                                              gradwire_error* error) {
  return new_strategy({__func__, error}, world, parameters, options,
                      [&](auto make) { return make.elastic_averaging(codec, optimizer); });
}

gradwire_strategy* gradwire_simulator(gradwire_world* world, gradwire_parameters* parameters,
                                      const char* codec, const char* optimizer, const char* options,
                                      gradwire_error* error) {
  return new_strategy({__func__, error}, world, parameters, options,
                      [&](auto make) { return make.simulator(codec, optimizer); });
}

gradwire_status gradwire_close_strategy(gradwire_strategy* strategy, gradwire_error* error) {
  return close(strategy, error);
}

}  // extern "C"
// NOLINTEND(misc-definitions-in-headers)

}  // namespace gradwire::detail::c
