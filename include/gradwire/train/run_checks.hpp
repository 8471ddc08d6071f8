// What a `Trainer` checks before it trains or scores.

#pragma once

#include <optional>

#include "gradwire/comm/agreement.hpp"
#include "gradwire/comm/backend.hpp"
#include "gradwire/train/run_plan.hpp"

namespace gradwire::detail {

/// Throws if ranks differ in their data or options, since they would see some samples twice and others never.
GRADWIRE_COLD inline void require_same_run(AnyBackend& world, const TrainerOptions& options,
                                           std::optional<std::size_t> samples, std::int64_t step,
                                           Count saving_callbacks) {
  Agreement agreement;
  const auto add = [&](std::string_view name, std::optional<Count> value, int /*least*/) {
    agreement.add(name, value ? text(std::int64_t{*value}) : "none");
  };
  add("the size of the data set", samples, 0);
  for_each_count(options, add);
  add("the step to start from", step, 0);
  add("the number of callbacks that save", saving_callbacks, 0);
  agreement.add("the order of samples",
                options.shuffle ? text("seed ", std::uint64_t{options.seed}) : "no shuffle");
  Channel& channel = world.channel();
  channel.run("Trainer", [&] { agreement.require(channel, "Give every rank the same data and options."); });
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
