#pragma once

// Optimizers that divide by a root of past squares, as torch.optim computes them. Adam has its own header.

#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>

#include "gradwire/optim/adam.hpp"

namespace gradwire {

/// Adagrad (Duchi, Hazan and Singer, 2011).
struct Adagrad {
  float lr = 0.01f;
  float lr_decay = 0;
  float weight_decay = 0;
  float initial_accumulator_value = 0;  ///< It is added to the state `sum`, which starts at zero.
  float eps = 1e-10f;

  static constexpr std::array state{"sum"};
  auto settings() { return std::tie(lr_decay, initial_accumulator_value, eps); }

  void validate() const {
    detail::require_not_negative("Adagrad's lr_decay", lr_decay);
    detail::require_not_negative("Adagrad's weight_decay", weight_decay);
    detail::require_not_negative("Adagrad's initial_accumulator_value", initial_accumulator_value);
    detail::require_not_negative("Adagrad's eps", eps);
  }

  [[nodiscard]] double prepare(const Step& step) const {
    return double{step.lr} / (1 + static_cast<double>(step.t - 1) * double{lr_decay});
  }

  template <class V>
  GRADWIRE_INLINE void operator()(double rate, V& weight, V grad, V& sum) const {
    grad += weight_decay * weight;
    sum += grad * grad;
    weight -= V(rate) * grad / (sqrt(sum + initial_accumulator_value) + eps);
  }
};

/// RMSprop (Tieleman and Hinton, 2012), centered as by Graves (2013).
struct RmsProp {
  float lr = 0.01f;
  float alpha = 0.99f;
  float eps = 1e-8f;
  float weight_decay = 0;
  float momentum = 0;
  bool centered = false;

  static constexpr std::array state{"square_avg", "momentum", "grad_avg"};
  auto settings() { return std::tie(alpha, eps, centered); }
  [[nodiscard]] std::size_t states_used() const {
    if (centered) return 3;
    return momentum == 0 ? 1 : 2;
  }

  void validate() const {
    detail::require_fraction("RmsProp's alpha", alpha);
    detail::require_not_negative("RmsProp's eps", eps);
    detail::require_not_negative("RmsProp's weight_decay", weight_decay);
    detail::require_not_negative("RmsProp's momentum", momentum);
  }

  template <class V>
  GRADWIRE_INLINE void operator()(const Step& step, V& weight, V grad, V& squares) const {
    observe(weight, grad, squares);
    weight -= step.lr * grad / (sqrt(squares) + eps);
  }

  template <class V>
  GRADWIRE_INLINE void operator()(const Step& step, V& weight, V grad, V& squares, V& velocity) const {
    observe(weight, grad, squares);
    descend(step, weight, grad, squares, velocity);
  }

  /// Rounding can take the variance below zero, where torch's root is NaN.
  template <class V>
  GRADWIRE_INLINE void operator()(const Step& step, V& weight, V grad, V& squares, V& velocity,
                                  V& mean) const {
    observe(weight, grad, squares);
    mean = alpha * mean + (V(1) - alpha) * grad;
    descend(step, weight, grad, max(squares - mean * mean, V(0)), velocity);
  }

 private:
  template <class V>
  GRADWIRE_INLINE void observe(const V& weight, V& grad, V& squares) const {
    grad += weight_decay * weight;
    squares = alpha * squares + (V(1) - alpha) * grad * grad;
  }

  template <class V>
  GRADWIRE_INLINE void descend(const Step& step, V& weight, const V& grad, const V& variance,
                               V& velocity) const {
    velocity = (step.has_momentum ? 0 : momentum) * velocity + grad / (sqrt(variance) + eps);
    weight -= step.lr * velocity;
  }
};

/// Adam with Nesterov's momentum (Dozat, 2016).
struct NAdam {
  float lr = 2e-3f;
  std::array<float, 2> betas{0.9f, 0.999f};
  float eps = 1e-8f;
  float weight_decay = 0;
  float momentum_decay = 4e-3f;
  bool decoupled_weight_decay = false;

  static constexpr std::array state{"exp_avg", "exp_avg_sq"};
  static constexpr bool needs_momentum_product = true;
  auto settings() { return std::tie(betas[1], eps, momentum_decay, decoupled_weight_decay); }

  void validate() const {
    detail::require_betas("NAdam", betas);
    detail::require_not_negative("NAdam's eps", eps);
    detail::require_not_negative("NAdam's weight_decay", weight_decay);
    detail::require_not_negative("NAdam's momentum_decay", momentum_decay);
  }

  struct Constants {
    double beta1, beta2, grad_rate, moment_rate, eps, shrink, decay;
  };

  /// Each step's momentum is its `betas[0]` times a factor that depends on the step alone. The product of all
  /// momenta so far soon vanishes, so that of the factors is computed anew.
  [[nodiscard]] Constants prepare(const Step& step) const {
    const double beta1 = step.has_momentum ? 0.0f : betas[0], beta2 = betas[1], rate = step.lr;
    const double fade = std::pow(0.96, double{momentum_decay}), decay = weight_decay;
    double product = detail::next_momentum_product(step.momentum_product, beta1, step.t - 1), faded = 1;
    for (std::int64_t t = 1; t <= step.t && product > 1e-18; ++t) product *= 1 - (faded *= fade) / 2;
    faded = std::pow(fade, step.t);
    const double now = beta1 * (1 - faded / 2), next = beta1 * (1 - faded * fade / 2);
    const double root = std::sqrt(1 - std::pow(beta2, step.t));
    return {beta1,
            beta2,
            rate * root * (1 - now) / (1 - product),
            rate * root * next / (1 - product * next),
            root * double{eps},
            decoupled_weight_decay ? 1 - rate * decay : 1,
            decoupled_weight_decay ? 0 : decay};
  }

  template <class V>
  GRADWIRE_INLINE void operator()(const Constants& c, V& weight, V grad, V& m, V& v) const {
    grad += V(c.decay) * weight;
    detail::advance_moments(c.beta1, c.beta2, grad, m, v);
    weight = V(c.shrink) * weight - (V(c.grad_rate) * grad + V(c.moment_rate) * m) / (sqrt(v) + V(c.eps));
  }
};

}  // namespace gradwire
