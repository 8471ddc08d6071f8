#pragma once

#include <algorithm>
#include <cstdint>

#include "gradwire/comm/agreement.hpp"
#include "gradwire/comm/backend.hpp"
#include "gradwire/comm/host_groups.hpp"
#include "gradwire/core/checks.hpp"

namespace gradwire {

struct LocalOptions {
  /// The steps from one average to the next.
  Count period = 8;
  /// So many first steps average their gradients, uncompressed, as `DataParallel` does.
  Count warm_up_steps = 0;
  /// An average travels while so many more steps run, and those steps are kept. At most `period / fragments`.
  Count delay = 0;
  /// The tensors form so many groups of about equal size, which are averaged at evenly spaced steps of the
  /// period. The bytes are the same, but each average has fewer.
  Count fragments = 1;
  /// The ranks of a host average their gradients at every step, as `DataParallel` does, and are one worker.
  bool host_as_worker = false;
  /// If above 0, a period ends after so long on each rank, so a fast one takes more steps and weighs more. It
  /// still counts as `period` steps.
  Seconds period_time{0};
};

namespace detail {

GRADWIRE_COLD inline Agreement agreement_on(const LocalOptions& options) {
  Agreement agreement;
  agreement.add("the delay", text(std::int64_t{options.delay}));
  agreement.add("the number of fragments", text(std::int64_t{options.fragments}));
  agreement.add("host_as_worker", options.host_as_worker ? "it on" : "it off");
  agreement.add("the period", text(std::int64_t{options.period}));
  agreement.add("period_time", text(options.period_time.count(), " s"));
  agreement.add("warm_up_steps", text(std::int64_t{options.warm_up_steps}));
  return agreement;
}

GRADWIRE_COLD inline const LocalOptions& agreed(AnyBackend& world, const LocalOptions& options) {
  require_at_least("LocalSgd's period", options.period, 1);
  require_at_least("LocalSgd's warm_up_steps", options.warm_up_steps, 0);
  require_at_least("LocalSgd's delay", options.delay, 0);
  require_at_least("LocalSgd's fragments", options.fragments, 1);
  if (options.period / options.fragments < std::max<std::int64_t>(options.delay, 1)) {
    throw InvalidArgument(
        text("LocalSgd's period of ", std::int64_t{options.period}, " is too short for ",
             std::int64_t{options.fragments}, " fragments with a delay of ", std::int64_t{options.delay},
             ". Each fragment needs a step of its own, and must arrive before the next leaves."));
  }
  require_not_negative("LocalSgd's period_time", options.period_time.count());
  if (options.host_as_worker && (world.swarm() || options.period_time > Seconds(0)))
    throw InvalidArgument(
        "host_as_worker needs a host's ranks to stay in step, which rules out a Swarm and period_time.");
  Channel& channel = world.fixed_ranks().channel();
  if (options.host_as_worker && options.delay > 0 && channel.accelerator() != nullptr &&
      channel.accelerator()->is_exclusive() && HostGroups(channel).size() > 1) {
    throw InvalidArgument(
        "under NCCL, a host's steps cannot run beside an average. With host_as_worker, set LocalSgd's delay "
        "to 0, or give it the backend that Nccl was made from.");
  }
  channel.run("LocalSgd",
              [&] { agreement_on(options).require(channel, "Use the same options on every rank."); });
  return options;
}

}  // namespace detail
}  // namespace gradwire
