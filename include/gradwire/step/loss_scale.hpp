#pragma once

#include <array>
#include <limits>

#include "gradwire/core/checks.hpp"
#include "gradwire/core/state.hpp"
#include "gradwire/step/options.hpp"

namespace gradwire {

struct LossScaleOptions {
  double initial = 65536;
  bool dynamic = true;
  double growth = 2;
  double backoff = 0.5;
  Count growth_interval = 2000;  ///< So many steps without an overflow let it grow.
  double floor = 1;              ///< An overflow at this scale is an error.
};

/// The factor on a loss that keeps 16-bit gradients from vanishing, adjusted as by torch's GradScaler. Every
/// rank has one, and all stay alike, since they see the same results.
class LossScale {
 public:
  explicit LossScale(const LossScaleOptions& options = {}) : options_(options), state_{options.initial, 0} {
    detail::require_positive("the initial loss scale", options.initial);
    detail::require_positive("the loss scale's floor", options.floor);
    detail::require_not_negative("the loss scale's growth minus 1", options.growth - 1);
    detail::require_positive("the loss scale's backoff", options.backoff);
    detail::require_fraction("the loss scale's backoff", static_cast<float>(options.backoff));
    detail::require_at_least("the loss scale's growth_interval", options.growth_interval, 1);
  }

  [[nodiscard]] double value() const { return options_.dynamic ? state_[0] : options_.initial; }

  /// Call it after each step. One that was skipped on request, or had no samples, changes nothing.
  void update(const StepResult& result) {
    if (!options_.dynamic) return;
    auto& [scale, good_steps] = state_;
    if (!detail::is_finite(result.grad_norm)) {
      if (scale <= options_.floor) {
        throw Error(detail::text("gradients are not finite even with the loss scale at ", scale,
                                 ", its floor. The model has diverged, or its input holds an inf or a NaN."));
      }
      state_ = {max(scale * options_.backoff, options_.floor), 0};
    } else if (result.applied && ++good_steps >= static_cast<double>(options_.growth_interval)) {
      const double grown = scale * options_.growth;
      state_ = {grown <= double{std::numeric_limits<float>::max()} ? grown : scale, 0};
    }
  }

  void visit_state(StateVisitor visit) {
    if (options_.dynamic) visit(detail::loose_state("loss_scale", state_));
  }

 private:
  LossScaleOptions options_;
  std::array<double, 2> state_;  ///< The scale, and the steps since it changed.
};

}  // namespace gradwire
