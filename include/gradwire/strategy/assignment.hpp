#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>

namespace gradwire::detail {

inline constexpr std::int64_t never = std::numeric_limits<std::int64_t>::max();

/// Ranks that step alone ask each other now and then whether one wants to stop. This gives the steps until
/// the next time, about two seconds away, if the last `steps` have taken `seconds`.
inline std::int64_t steps_to_next_stop_check(std::int64_t steps, double seconds) {
  const auto last = static_cast<double>(steps);
  return static_cast<std::int64_t>(std::clamp(2 * last / std::max(seconds, 1e-9), 1.0, 8 * last));
}

/// What a worker is to compute next: the batch that rank `data_rank` would have at `step` if all went in
/// lock-step.
struct Assignment {
  static constexpr int no_batch = -1;

  std::int64_t step = 0;
  /// Where the run of steps began that it was dealt. No later turn lies before that.
  std::int64_t first = 0;
  std::int64_t stop = never;  ///< The step before which all workers stop, since one has asked for that.
  std::int64_t report_by =
      1;  ///< The step before which it must speak to the servers again, to learn of a stop.
  int data_rank = no_batch;
  bool over = false;  ///< All workers have run dry before `step`.
};

/// Hands out turns, so that fast workers take over what slow ones have not come to.
class BatchAssigner {
 public:
  virtual ~BatchAssigner() = default;

  /// The number of workers at the start.
  [[nodiscard]] virtual int worker_count() const = 0;
  /// A strategy's `step` brings the next.
  [[nodiscard]] virtual Assignment assignment() const = 0;
  /// Says that the next step has no batch, and that no later one will before the next deal.
  virtual void mark_exhausted() = 0;
  /// Call it often during long work without steps, which would otherwise count as silence.
  virtual void keep_alive() = 0;

  /// Waits until all workers have come to `step`, except those that are gone. The strategy's world is then
  /// that of the workers who came.
  virtual void barrier(std::int64_t step) = 0;
  /// A meeting after which turns start anew from `step`.
  virtual void reassign(std::int64_t step) = 0;
};

}  // namespace gradwire::detail
