#pragma once

#include <algorithm>

#include "gradwire/comm/backend.hpp"
#include "gradwire/strategy/server/connection.hpp"
#include "gradwire/train/stepper.hpp"

namespace gradwire::detail {

/// Lets ranks that step alone hear of a stop within seconds, however long their period is. At each check they
/// agree on the number of steps until the next, from the speed of the slowest rank.
class StopCheck {
 public:
  /// All ranks call this after each step. It returns the same on all.
  bool any_wants_to_stop(AnyBackend& world, bool own) {
    if (++steps_ < interval_) return false;
    struct Note {
      double seconds;
      bool stop;
    };
    Note all{0, false};
    Channel& channel = world.channel();
    channel.run("a check for a stop", [&] {
      channel.meet(Call("stop check"), Note{watch_.lap(), own});
      for (int rank = 0; rank < channel.size(); ++rank) {
        const auto note = channel.note_of<Note>(rank);
        all = {std::max(all.seconds, note.seconds), all.stop || note.stop};
      }
    });
    watch_.lap();
    interval_ = steps_to_next_stop_check(std::exchange(steps_, 0), all.seconds);
    return all.stop;
  }

 private:
  Stopwatch watch_;
  std::int64_t steps_ = 0, interval_ = 1;
};

}  // namespace gradwire::detail
