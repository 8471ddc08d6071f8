#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <optional>
#include <utility>
#include <vector>

#include "gradwire/core/algorithms.hpp"
#include "gradwire/core/state.hpp"
#include "gradwire/strategy/flat_layout.hpp"

namespace gradwire::detail {

/// Says at which steps of a period the fragments of a `LocalSgd` take their turns, and counts what each has
/// learnt since its last. It counts by tensor, so that a run can resume with other fragments.
class FragmentSchedule {
 public:
  GRADWIRE_COLD FragmentSchedule(const FlatLayout& layout, std::int64_t period, std::int64_t delay)
      : period_(period),
        delay_(delay),
        fragments_(static_cast<std::int64_t>(layout.fragments)),
        earlier_samples_(layout.tensors.size()),
        moved_(layout.tensors.size()) {
    for (const FlatTensor& tensor : layout.tensors) fragment_of_.push_back(tensor.fragment);
  }

  [[nodiscard]] std::int64_t warm_up_steps() const { return counts_.warm_up_steps; }
  void count_warm_up_step() { ++counts_.warm_up_steps; }

  /// Counts a step that a rank has taken alone.
  void count_step(std::int64_t samples) {
    // The optimizers' states now differ, so a resumed run must not take up a longer warm-up.
    counts_.warm_up_steps = std::numeric_limits<std::int64_t>::max();
    samples_ += samples;
    steps_to_landing_ = std::max<std::int64_t>(0, steps_to_landing_ - 1);
    fill_with(moved_, std::uint8_t{1});
  }

  /// Moves a step on in the period, and returns the fragment whose turn it is now, if any.
  std::optional<std::size_t> advance() {
    if (++counts_.steps_in_period >= period_) {
      start_period();
      return fragments_ - 1;
    }
    for (std::int64_t turn = 1; turn < fragments_; ++turn) {
      if (period_ / fragments_ * turn + period_ % fragments_ * turn / fragments_ == counts_.steps_in_period)
        return turn - 1;
    }
    return std::nullopt;
  }

  void start_period() { counts_.steps_in_period = 0; }
  [[nodiscard]] std::int64_t steps_in_period() const { return counts_.steps_in_period; }

  /// Returns this rank's samples since the fragment's last turn.
  std::int64_t take_turn(std::size_t fragment) {
    std::int64_t most = 0;
    for (std::size_t i = 0; i < moved_.size(); ++i) {
      earlier_samples_[i] += samples_;
      if (fragment_of_[i] != fragment) continue;
      most = std::max(most, std::exchange(earlier_samples_[i], 0));
      moved_[i] = 0;
    }
    samples_ = 0;
    steps_to_landing_ = delay_;
    return most;
  }

  /// This rank's, since the last turn of a tensor of the layout.
  [[nodiscard]] std::int64_t unshared_samples(std::size_t index) const {
    return earlier_samples_[index] + samples_;
  }
  void forget_samples() {
    samples_ = 0;
    fill_with(earlier_samples_, 0);
  }

  [[nodiscard]] bool is_time_to_land() const { return steps_to_landing_ == 0; }

  /// Whether ranks have stepped since the fragment's last turn.
  [[nodiscard]] bool has_moved(std::size_t fragment) const {
    for (std::size_t i = 0; i < moved_.size(); ++i) {
      if (fragment_of_[i] == fragment && moved_[i] != 0) return true;
    }
    return false;
  }
  [[nodiscard]] bool any_has_moved() const { return contains(moved_, 1); }

  /// Returns how many averages have failed since all fragments last succeeded in a row.
  std::int64_t count_average(bool failed) {
    streak_.successes = failed ? 0 : streak_.successes + 1;
    streak_.failures = streak_.successes >= fragments_ ? 0 : streak_.failures + (failed ? 1 : 0);
    return streak_.failures;
  }

  GRADWIRE_COLD void visit_state(StateVisitor visit) {
    const auto show_optional = [&](const State& state) { visit(stored_as(Storage::zero_if_absent, state)); };
    visit(state_of_fields<std::int64_t>("counts", counts_, Spread::same));
    visit(loose_state("samples", std::span(&samples_, 1), Spread::own));
    show_optional(loose_state("earlier_samples", earlier_samples_, Spread::own));
    show_optional(loose_state("steps_to_landing", std::span(&steps_to_landing_, 1)));
    show_optional(state_of_fields<std::int64_t>("streak", streak_, Spread::same));
    show_optional(loose_state("moved", moved_));
    // A checkpoint of format 1 has one fragment, and does not say that it has moved.
    if (counts_.steps_in_period > 0 && !any_has_moved()) fill_with(moved_, std::uint8_t{1});
  }

 private:
  struct Counts {
    std::int64_t warm_up_steps = 0, steps_in_period = 0;
  };

  struct Streak {
    std::int64_t failures = 0, successes = 0;
  };

  std::int64_t period_, delay_, fragments_;
  Counts counts_;
  Streak streak_;
  std::int64_t steps_to_landing_ = 0;
  std::int64_t samples_ = 0;                   ///< This rank's, since the last turn of any fragment.
  std::vector<std::int64_t> earlier_samples_;  ///< From a tensor's last turn until then.
  std::vector<std::uint8_t> moved_;
  std::vector<std::size_t> fragment_of_;
};

}  // namespace gradwire::detail
