#pragma once

#include <algorithm>
#include <cstdint>
#include <string_view>
#include <utility>

#include "gradwire/comm/backend.hpp"
#include "gradwire/strategy/server/connection.hpp"
#include "gradwire/train/stepper.hpp"

namespace gradwire::detail {

/// Lets ranks that step alone hear of a stop within seconds, however long their period is. At each check they
/// agree on the number of steps until the next, from the speed of the slowest rank. Their notes travel during
/// the first quarter of those steps, so neither a link's delay nor a rank that lags a little holds anyone up.
class StopCheck {
 public:
  /// All ranks call this after each step. It returns the same on all.
  bool any_wants_to_stop(AnyBackend& world, bool own) {
    constexpr std::string_view operation = "a check for a stop";
    Channel& channel = world.channel();
    if (++steps_ >= interval_) {
      channel.run(operation, [&] { channel.start_meeting(Call("stop check"), Note{watch_.lap(), own}); });
      timed_steps_ = std::exchange(steps_, 0);
    }
    if (timed_steps_ == 0 || steps_ < interval_ / 4) return false;
    Note all{0, false};
    channel.run(operation, [&] {
      channel.finish_meeting();
      for (int rank = 0; rank < channel.size(); ++rank) {
        const auto note = channel.note_of<Note>(rank);
        all = {std::max(all.seconds, note.seconds), all.stop || note.stop};
      }
    });
    interval_ = steps_to_next_stop_check(std::exchange(timed_steps_, 0), all.seconds);
    return all.stop;
  }

 private:
  struct Note {
    double seconds;
    bool stop;
  };

  Stopwatch watch_;
  std::int64_t steps_ = 0, interval_ = 1;
  std::int64_t timed_steps_ = 0;  ///< Those before the check that is under way, or 0 if there is none.
};

}  // namespace gradwire::detail
