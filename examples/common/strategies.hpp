#pragma once

// What the settings of the strategy mean in gradwire's terms.

#include <algorithm>
#include <gradwire/gradwire.hpp>
#include <map>
#include <optional>
#include <string>

#include "optimizers.hpp"

namespace train {

inline std::optional<gradwire::AnyCodec> pull_codec_of(const StrategySettings& s) {
  return s.pull_compress.empty() ? std::nullopt : std::optional(gradwire::parse_codec(s.pull_compress));
}

inline std::optional<gradwire::Seconds> silence_of(const StrategySettings& s) {
  return s.silence ? std::optional(gradwire::Seconds(*s.silence)) : std::nullopt;
}

inline gradwire::Staleness staleness_of(const Settings& settings) {
  using enum gradwire::Staleness;
  const std::map<std::string, gradwire::Staleness> named{
      {"none", none},       {"divide-rate", divide_rate},
      {"dc-asgd", dc_asgd}, {"dc-asgd-adaptive", dc_asgd_adaptive},
      {"dana", dana},       {"gap-aware", gap_aware}};
  if (!settings.strategy.staleness.empty()) return named.at(settings.strategy.staleness);
  const bool has_velocity = settings.optimizer == "sgd" || settings.optimizer == "nesterov";
  return settings.strategy.name == "ps-async" && has_velocity && !settings.compress.starts_with("dgc") ? dana
                                                                                                       : none;
}

inline gradwire::ServerOptions server_options(const Settings& settings) {
  const StrategySettings& s = settings.strategy;
  return {.servers = s.servers.value_or(1),
          .asynchronous = s.name == "ps-async",
          .backup_workers = s.backup_workers.value_or(0),
          .max_delay = s.max_delay,
          .staleness = staleness_of(settings),
          .lambda = s.lambda,
          .pull_codec = pull_codec_of(s),
          .silence = silence_of(s)};
}

inline gradwire::ElasticOptions elastic_options(const StrategySettings& s) {
  return {s.servers.value_or(1),
          s.name == "elastic-async",
          s.period.value_or(4),
          s.alpha,
          s.rho,
          pull_codec_of(s),
          silence_of(s)};
}

/// An asynchronous server applies each worker's gradient where others apply their mean.
template <gradwire::Device D>
gradwire::BasicAnyOptimizer<float, D> optimizer_among(int workers, const Settings& settings) {
  auto optimizer = optimizer_of<D>(settings);
  const bool divides = settings.strategy.name == "ps-async" && !settings.strategy.whole_rate &&
                       staleness_of(settings) != gradwire::Staleness::divide_rate;
  if (divides)
    optimizer.lr /= static_cast<float>(
        settings.strategy.simulate.value_or(std::min(workers, settings.replicas.value_or(workers))));
  return optimizer;
}

template <gradwire::Device D>
gradwire::BasicAnyOptimizer<float, D> outer_optimizer_of(const StrategySettings& s) {
  if (s.outer_optimizer == "none") return gradwire::Sgd{.lr = 1};
  const std::string name = s.outer_optimizer.empty() ? "nesterov" : s.outer_optimizer;
  auto optimizer = optimizer_named<D>(name);
  if (name == "sgd" || name == "nesterov") {
    const gradwire::Sgd usual = gradwire::DiLoCoOptions().outer;
    optimizer.lr = usual.lr;
    optimizer.momentum = usual.momentum;
  }
  optimizer.lr = s.outer_lr.value_or(optimizer.lr);
  if (s.outer_momentum) optimizer.momentum = s.outer_momentum;
  return optimizer;
}

inline gradwire::LocalOptions local_options(const StrategySettings& s,
                                            std::span<const gradwire::Tensor> tensors) {
  gradwire::LocalOptions options{
      .period = s.period.value_or(32), .delay = s.delay.value_or(0), .fragments = s.fragments.value_or(1)};
  if (s.name == "diloco") {
    gradwire::DiLoCoOptions diloco{.delay = s.delay, .fragments = s.fragments};
    if (s.period) diloco.period = *s.period;
    options = diloco.local(tensors);
  }
  options.warm_up_steps = s.sync_steps.value_or(0);
  options.host_as_worker = s.host_as_worker;
  options.period_time = gradwire::Seconds(s.period_time.value_or(0));
  return options;
}

/// The steps of `local-sgd` have their momentum already, so Dgc gets none unless its spec states one.
inline std::string spec_for_averages(std::string spec) {
  const std::size_t end = std::min(spec.find('+'), spec.size());
  if (spec.starts_with("dgc:") && spec.find(':', 4) >= end) spec.insert(end, ":0");
  return spec;
}

template <gradwire::Device D>
gradwire::BasicAnyStrategy<float, D> strategy_of(const Settings& settings, gradwire::AnyBackend& world,
                                                 gradwire::Parameters<float, D>& parameters) {
  namespace gw = gradwire;
  const StrategySettings& s = settings.strategy;
  const auto optimizer = optimizer_among<D>(world.size() - s.server_ranks(), settings);
  const gw::SyncOptions sync{.clip_norm = settings.clip_norm,
                             .seed = settings.seed,
                             .local_clip_norm = settings.local_clip_norm,
                             .check_every = settings.check_every,
                             .residual_decay = settings.residual_decay.value_or(1),
                             .mean_over_senders = settings.mean_over_senders,
                             .correct_lag = !settings.no_lag_correction,
                             .per_host = !settings.compress_per_rank};
  if (s.name == "data-parallel")
    return gw::DataParallel(world, parameters, gw::parse_codec<D>(settings.compress), optimizer, sync);
  if (s.is_local()) {
    return gw::LocalSgd(world, parameters, gw::parse_codec<D>(spec_for_averages(settings.compress)),
                        optimizer, outer_optimizer_of<D>(s), local_options(s, parameters.tensors()), sync);
  }
  const gw::AnyCodec codec = gw::parse_codec(settings.compress);
  if (s.is_elastic())
    return gw::ElasticAveraging(world, parameters, codec, optimizer, elastic_options(s), sync);
  if (!s.simulate)
    return gw::ParameterServer(world, parameters, codec, optimizer, server_options(settings), sync);
  return gw::Simulator(world, parameters, codec, optimizer, {*s.simulate, s.spread.value_or(0)},
                       server_options(settings), sync);
}

// strategies.cpp compiles these once for both programs.
extern template gradwire::AnyOptimizer outer_optimizer_of<gradwire::Host>(const StrategySettings&);
extern template gradwire::AnyStrategy strategy_of(const Settings&, gradwire::AnyBackend&,
                                                  gradwire::Parameters<>&);

}  // namespace train
