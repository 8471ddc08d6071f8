// What a `Trainer` checks before it trains or scores.

#pragma once

#include <optional>

#include "gradwire/comm/agreement.hpp"
#include "gradwire/comm/packets.hpp"
#include "gradwire/train/run_plan.hpp"

namespace gradwire::detail {

/// Ranks that differ in their data or options would see some samples twice and others never.
GRADWIRE_COLD inline Agreement agreement_on_run(const TrainerOptions& options,
                                                std::optional<std::size_t> samples, Count saving_callbacks) {
  Agreement agreement;
  const auto add = [&](std::string_view name, std::optional<Count> value, int /*least*/) {
    agreement.add(name, value ? text(std::int64_t{*value}) : "none");
  };
  add("the size of the data set", samples, 0);
  for_each_count(options, add);
  add("the number of callbacks that save", saving_callbacks, 0);
  agreement.add("the order of samples",
                options.shuffle ? text("seed ", std::uint64_t{options.seed}) : "no shuffle");
  return agreement;
}

GRADWIRE_COLD inline void require_same_run(AnyBackend& world, Agreement agreement, std::int64_t step) {
  agreement.add("the step to start from", text(step));
  run_jointly(world.channel(), "Trainer", [&](Channel& channel) {
    agreement.require(channel, "Give every rank the same data and options.");
  });
}

/// Throws unless every member's batches can be dealt when they are due, and rounds by the clock are in a
/// swarm.
GRADWIRE_COLD inline void require_dealable(const AnyBackend& world, const TrainerOptions& options,
                                           bool has_size, bool has_timed_rounds) {
  if (!world.swarm() && has_timed_rounds)
    throw InvalidArgument(
        "a Trainer takes period_time only in a Swarm, which deals the samples among uneven members.");
  const char* const obstacle = !has_size                                      ? "a stream"
                               : options.prefetch > 0                         ? "prefetch"
                               : options.replicas || options.replica_schedule ? "replicas"
                                                                              : nullptr;
  if (world.swarm() && obstacle != nullptr)
    throw InvalidArgument(text("a Trainer in a Swarm cannot take ", obstacle,
                               ", since it deals each batch to whoever is there."));
}

/// A position within a pass is valid only while the data comes in the same order. This checks and updates
/// `order`, a hash of the settings that decide that order.
GRADWIRE_COLD inline void check_sample_order(AnyBackend& world, const TrainerOptions& o,
                                             std::optional<std::size_t> samples, Position& at,
                                             std::uint64_t& order) {
  const std::uint64_t now = samples
                                ? derive(o.shuffle ? o.seed : Seed(0), *samples, o.shuffle)
                                : derive(o.drop_last ? 1 : 0, world.size(), std::int64_t{o.batch_size},
                                         std::int64_t{o.accumulate}, std::int64_t{o.replicas.value_or(0)});
  if (at.steps_in_pass > 0 && now != order) {
    if (samples) {
      throw InvalidArgument(
          "this run stopped within an epoch, and the seed, shuffle or size of its data has changed. "
          "Some samples would come twice and others never.");
    }
    at.steps_in_pass = 0;
    if (world.rank() == 0)
      world.channel().warn(
          "the ranks or the batch size have changed, so the training stream starts its pass again.");
  }
  order = now;
}

}  // namespace gradwire::detail
