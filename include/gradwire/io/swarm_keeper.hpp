#pragma once

#include <cstdint>
#include <optional>
#include <utility>

#include "gradwire/io/checkpoint_keeper.hpp"
#include "gradwire/io/run_mark.hpp"
#include "gradwire/io/save.hpp"

namespace gradwire::detail {

/// Decides whether this member of a swarm is the one that writes to a checkpoint folder, and makes that
/// folder the run's.
class SwarmKeeper {
 public:
  explicit SwarmKeeper(const CheckpointKeeper& keeper)
      : keeper_(keeper), mark_(RunMark::inside(keeper.store().folder())) {}

  /// All members call this together. It costs flights only when they have changed.
  bool keeps(AnyBackend& world) {
    if (elected_in_ != world.swarm()->number())
      keeps_ = keeps_for_swarm(world, [this] { return keeper_.place_of_probe(); });
    elected_in_ = world.swarm()->number();
    return keeps_;
  }
  void forget_election() { elected_in_.reset(); }

  /// Returns whether the keeper may save `step`. One that was cut off may still hold the folder's lock, and
  /// one that has gone must not replace what the others have saved since. `again` is as for
  /// `CheckpointKeeper::lock`.
  GRADWIRE_COLD bool lock(ChangingWorld& swarm, std::optional<std::int64_t> step, bool again) {
    const bool is_member = swarm.number() != 0, is_runs = mark_.names(swarm.run_id());
    if (!is_member && is_runs && !keeper_.store().later_than(step.value_or(-1)).empty()) return false;
    try {
      keeper_.lock(swarm.channel(), again || (is_member && is_runs));
    } catch (const Error&) {
      if (is_member)
        swarm.channel().warn("a checkpoint is left out, because " + cause_of(std::current_exception()));
      return false;
    }
    if (!again) claim(swarm);
    if (is_member) {
      tenure_ = mark_.tenure(swarm.run_id(), swarm.number());
      tenure_.begin();
    } else if (!again) {
      tenure_.extend_to_latest();  // It has the lock, which the last keeper has thus given up.
    }
    return true;
  }

  /// After `lock`.
  [[nodiscard]] const Tenure& tenure() const { return tenure_; }

  /// A founder has chosen what to resume. A newcomer has not, so its folder may hold any other run.
  GRADWIRE_COLD void claim(ChangingWorld& swarm) {
    has_claimed_ = true;
    tenure_ = mark_.tenure(swarm.run_id(), swarm.number());
    if (mark_.names(swarm.run_id())) return;
    if (swarm.has_joined_late()) {
      std::optional<BestSoFar> none;
      keeper_.start_run(swarm.channel(), 0, none);
      has_found_other_run_ = true;
    }
    mark_.set(swarm.run_id());
  }

  [[nodiscard]] bool has_held_election() const { return elected_in_.has_value(); }
  [[nodiscard]] bool is_in_charge() const { return keeps_ && has_claimed_; }
  [[nodiscard]] bool has_found_other_run() const { return has_found_other_run_; }

 private:
  CheckpointKeeper keeper_;
  RunMark mark_;
  std::optional<std::uint32_t> elected_in_;  ///< The membership for which `keeps_` holds.
  Tenure tenure_;
  bool keeps_ = false, has_claimed_ = false, has_found_other_run_ = false;
};

}  // namespace gradwire::detail
