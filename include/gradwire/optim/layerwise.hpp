#pragma once

// Optimizers for large batches, which fit each tensor's rate to the norm of its weights.

#include <array>
#include <cmath>
#include <limits>

#include "gradwire/optim/adam.hpp"

namespace gradwire {

/// LAMB (You et al., 2020): Adam's step, scaled to the rate times the norm of the weights.
struct Lamb {
  float lr = 1e-3f;
  std::array<float, 2> betas{0.9f, 0.999f};
  float eps = 1e-6f;
  float weight_decay = 0;
  /// The norm of the weights is taken to lie between these.
  float lower_bound = 0;
  float upper_bound = std::numeric_limits<float>::max();

  static constexpr std::array state{"exp_avg", "exp_avg_sq"};
  auto settings() { return std::tie(betas[1], eps, lower_bound, upper_bound); }

  void validate() const {
    detail::require_betas("Lamb", betas);
    detail::require_not_negative("Lamb's eps", eps);
    detail::require_not_negative("Lamb's weight_decay", weight_decay);
    detail::require_not_negative("Lamb's lower_bound", lower_bound);
    detail::require_not_negative("Lamb's upper_bound minus its lower_bound", upper_bound - lower_bound);
  }

  struct Constants {
    double beta1, beta2, correction, eps, rate;
  };

  [[nodiscard]] Constants prepare(const Step& step) const {
    const double beta1 = step.has_momentum ? 0.0f : betas[0], beta2 = betas[1];
    const double root = std::sqrt(1 - std::pow(beta2, step.t));
    return {beta1, beta2, root / (1 - std::pow(beta1, step.t)), root * double{eps}, step.lr};
  }

  template <class V>
  GRADWIRE_INLINE V direction(const Constants& c, const V& weight, const V& grad, V& m, V& v) const {
    detail::advance_moments(c.beta1, c.beta2, grad, m, v);
    return V(c.correction) * m / (sqrt(v) + V(c.eps)) + weight_decay * weight;
  }

  GRADWIRE_INLINE void adapt(Constants& c, const Norms& norms) const {
    const double weight = min(max(norms.weight, double{lower_bound}), double{upper_bound});
    if (weight > 0 && norms.direction > 0) c.rate *= weight / norms.direction;
  }

  template <class V>
  GRADWIRE_INLINE void operator()(const Constants& c, V& weight, V grad, V& m, V& v) const {
    weight -= V(c.rate) * direction(c, weight, grad, m, v);
  }
};

namespace detail {

/// Momentum with the rate inside the velocity, where a rate that changes with every step belongs.
template <class O, class V>
GRADWIRE_INLINE void descend_at_own_rate(const O& o, const Step& step, V& weight, const V& grad,
                                         V& velocity) {
  velocity = (step.has_momentum ? 0 : o.momentum) * velocity + step.lr * (grad + o.weight_decay * weight);
  weight -= velocity;
}

}  // namespace detail

/// LARS (You, Gitman and Ginsburg, 2017). Tensors without decay, such as biases, keep the plain rate.
struct Lars {
  float lr = 0.1f;
  float momentum = 0;
  float eta = 1e-3f;  ///< The trust coefficient.
  float eps = 1e-8f;
  float weight_decay = 0;

  static constexpr std::array state{"momentum"};
  auto settings() { return std::tie(eta, eps); }

  void validate() const {
    detail::require_not_negative("Lars's momentum", momentum);
    detail::require_not_negative("Lars's eta", eta);
    detail::require_not_negative("Lars's eps", eps);
    detail::require_not_negative("Lars's weight_decay", weight_decay);
  }

  template <class V>
  GRADWIRE_INLINE V direction(const Step& /*step*/, const V& /*weight*/, const V& grad,
                              V& /*velocity*/) const {
    return grad;
  }

  /// With the norm from after clipping, it would undo the clipping.
  GRADWIRE_INLINE void adapt(Step& step, const Norms& norms) const {
    if (!step.decay || norms.weight == 0 || norms.direction == 0) return;
    const double below = norms.direction / norms.clip + double{weight_decay} * norms.weight + double{eps};
    step.lr *= static_cast<float>(double{eta} * norms.weight / below);
  }

  template <class V>
  GRADWIRE_INLINE void operator()(const Step& step, V& weight, V grad, V& velocity) const {
    detail::descend_at_own_rate(*this, step, weight, grad, velocity);
  }
};

/// Large-batch SGD, as MXNet's LBSGD in its lars mode: each tensor's rate is multiplied by the ratio of the
/// norms of its weights and its gradient, within 0.01 and 100.
struct LbSgd {
  float lr = 0.01f;
  float momentum = 0;
  float weight_decay = 0;

  static constexpr std::array state{"momentum"};

  void validate() const {
    detail::require_not_negative("LbSgd's momentum", momentum);
    detail::require_not_negative("LbSgd's weight_decay", weight_decay);
  }

  template <class V>
  GRADWIRE_INLINE V direction(const Step& /*step*/, const V& /*weight*/, const V& grad,
                              V& /*velocity*/) const {
    return grad;
  }

  GRADWIRE_INLINE void adapt(Step& step, const Norms& norms) const {
    const double squares = norms.weight * norms.weight, gradient = norms.direction / norms.clip;
    const double ratio = sqrt(squares / (gradient * gradient + double{weight_decay} * squares + 1e-18));
    step.lr *= static_cast<float>(min(max(ratio, 0.01), 100.0));
  }

  template <class V>
  GRADWIRE_INLINE void operator()(const Step& step, V& weight, V grad, V& velocity) const {
    detail::descend_at_own_rate(*this, step, weight, grad, velocity);
  }
};

}  // namespace gradwire
