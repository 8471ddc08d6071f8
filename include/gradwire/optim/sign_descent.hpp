#pragma once

// Optimizers that move every weight by the rate, or not at all.

#include <array>

#include "gradwire/optim/optimizer.hpp"

namespace gradwire {

/// Lion (Chen et al., 2023): steps by the sign of an interpolated momentum.
struct Lion {
  float lr = 1e-4f;
  std::array<float, 2> betas{0.9f, 0.99f};
  float weight_decay = 0;

  static constexpr std::array state{"exp_avg"};
  auto settings() { return std::tie(betas[1]); }

  void validate() const {
    detail::require_betas("Lion", betas);
    detail::require_not_negative("Lion's weight_decay", weight_decay);
  }

  struct Constants {
    double beta1, beta2, rate;
  };

  [[nodiscard]] Constants prepare(const Step& step) const {
    return {step.has_momentum ? 0.0f : betas[0], betas[1], step.lr};
  }

  template <class V>
  GRADWIRE_INLINE void operator()(const Constants& c, V& weight, V grad, V& m) const {
    weight -= V(c.rate) * (sign(V(c.beta1) * m + V(1 - c.beta1) * grad) + weight_decay * weight);
    m = V(c.beta2) * m + V(1 - c.beta2) * grad;
  }
};

/// Signum (Bernstein et al., 2018): steps by the sign of the momentum. Without momentum it is signSGD, and
/// both decays are decoupled.
struct Signum {
  float lr = 0.01f;
  float momentum = 0.9f;
  float weight_decay = 0;     ///< Joins the gradient.
  float decoupled_decay = 0;  ///< Shrinks the weights.

  static constexpr std::array state{"momentum"};
  auto settings() { return std::tie(decoupled_decay); }

  void validate() const {
    detail::require_fraction("Signum's momentum", momentum);
    detail::require_not_negative("Signum's weight_decay", weight_decay);
    detail::require_not_negative("Signum's decoupled_decay", decoupled_decay);
  }

  template <class V>
  GRADWIRE_INLINE void operator()(const Step& step, V& weight, V grad, V& m) const {
    const float kept = step.has_momentum ? 0 : momentum, coupled = kept == 0 ? 0 : weight_decay;
    const float shrink = (step.decay ? decoupled_decay : 0) + (weight_decay - coupled);
    m = kept * m + (V(1) - kept) * (grad + coupled * weight);
    weight -= step.lr * (sign(m) + shrink * weight);
  }
};

}  // namespace gradwire
