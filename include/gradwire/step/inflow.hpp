#pragma once

#include <span>

#include "gradwire/core/state.hpp"
#include "gradwire/core/verdict.hpp"

namespace gradwire::detail {

/// Estimates the norm of a step's true mean gradient, which no rank sees through a lossy codec, from the
/// norms of the ranks' weighed gradients.
struct Inflow {
  double sum = 0, squares = 0;

  GRADWIRE_INLINE void add(double norm) {
    sum += norm;
    squares += norm * norm;
  }

  /// It is never 3 times too small, as for an outlier that all ranks share. Independent gradients get their
  /// true norm on up to 8 ranks, and on more a larger one, which the ceiling follows within a few steps.
  [[nodiscard]] GRADWIRE_INLINE double norm() const { return max(sqrt(squares), sum / 2.9); }

  /// On a mean with the given sum of squares. It limits the update, and says how much of the step's gradients
  /// feedback may keep under an `InflowLimit`'s `ceiling`.
  [[nodiscard]] GRADWIRE_INLINE Verdict verdict(double mean_squares, double clip_norm, double ceiling) const {
    if (!is_finite(mean_squares)) return {not_a_number(), 1, false};
    const double admitted = norm() > ceiling && ceiling > 0 ? ceiling / norm() : 1;
    return {sqrt(mean_squares),
            min(clip_factor(sqrt(mean_squares), clip_norm), admitted),
            true,
            false,
            norm(),
            admitted};
  }
};

/// Makes `clip_norm` hold under feedback. Clipping the mean alone would leave most of an outlier in the
/// residual, which would replay it for hundreds of steps. So gradients above a ceiling are scaled down to it,
/// in the update and in the residual alike. The ceiling is `clip_norm`, or else follows the usual gradients
/// slowly, so that a run whose every step is clipped keeps its residual in the units of its gradients.
class InflowLimit {
 public:
  /// With a `clip_norm` of 0 it limits nothing.
  explicit InflowLimit(double clip_norm = 0) : clip_norm_(clip_norm) {}

  [[nodiscard]] bool enabled() const { return clip_norm_ > 0; }
  [[nodiscard]] double ceiling() const { return enabled() ? max(clip_norm_, usual_) : 0; }

  /// After a step that was applied.
  void follow(double inflow) { usual_ = min(1.1 * ceiling(), 0.9 * ceiling() + 0.1 * 1.5 * inflow); }

  void visit_state(StateVisitor visit, Spread spread) {
    visit(stored_as(Storage::zero_if_absent, loose_state("clip_ceiling", std::span(&usual_, 1), spread)));
  }

 private:
  double clip_norm_;
  double usual_ = 0;
};

}  // namespace gradwire::detail
