#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <string_view>

#include "gradwire/optim/optimizer.hpp"

namespace gradwire {
namespace detail {

template <class V>
GRADWIRE_INLINE void advance_moments(double beta1, double beta2, const V& grad, V& m, V& v) {
  m = V(beta1) * m + V(1 - beta1) * grad;
  v = V(beta2) * v + V(1 - beta2) * grad * grad;
}

/// A momentum of beta holds a gradient back for beta / (1 - beta) steps on average. This is the one for the
/// steps that feedback has not spent already.
inline double momentum_after_lag(double beta, double lag) {
  if (lag == 0) return beta;
  const double left = std::max(beta / (1 - beta) - lag, 0.0);
  return left / (1 + left);
}

/// Where gradients lag more than under a momentum of 0.9, a lower rate does better. The power fits a language
/// model.
inline double rate_after_lag(double lag) { return lag <= 9 ? 1 : std::pow(10 / (1 + lag), 0.25); }

enum class Decay : bool { coupled, decoupled };

template <Decay Kind>
struct BasicAdam {
  float lr = 1e-3f;
  std::array<float, 2> betas{0.9f, 0.999f};
  float eps = 1e-8f;
  float weight_decay = Kind == Decay::decoupled ? 0.01f : 0.0f;
  bool amsgrad = false;  ///< Divides by the largest second moment so far (Reddi et al., 2018).

  static constexpr std::string_view name = Kind == Decay::decoupled ? "AdamW" : "Adam";
  static constexpr std::array state{"exp_avg", "exp_avg_sq", "max_exp_avg_sq"};
  auto settings() { return std::tie(betas[1], eps, amsgrad); }
  [[nodiscard]] std::size_t states_used() const { return amsgrad ? 3 : 2; }

  void validate() const {
    require_betas("Adam", betas);
    require_not_negative("Adam's eps", eps);
    require_not_negative("Adam's weight_decay", weight_decay);
  }

  /// Computed in double and rounded to `V` once. Both bias corrections are folded into `rate` and `eps`.
  struct Constants {
    double beta1, beta2, rate, eps, shrink;
  };

  [[nodiscard]] Constants prepare(const Step& step) const {
    const double beta1 = step.has_momentum ? 0 : momentum_after_lag(betas[0], step.lag), beta2 = betas[1];
    const double root = std::sqrt(1 - std::pow(beta2, step.t)), rate = step.lr;
    return {beta1, beta2, rate * rate_after_lag(step.lag) * root / (1 - std::pow(beta1, step.t)),
            root * double{eps}, 1 - rate * double{weight_decay}};
  }

  template <class V>
  GRADWIRE_INLINE void operator()(const Constants& c, V& weight, V grad, V& m, V& v) const {
    advance(c, weight, grad, m, v);
    weight -= V(c.rate) * m / (sqrt(v) + V(c.eps));
  }

  template <class V>
  GRADWIRE_INLINE void operator()(const Constants& c, V& weight, V grad, V& m, V& v, V& largest_v) const {
    advance(c, weight, grad, m, v);
    largest_v = max(largest_v, v);
    weight -= V(c.rate) * m / (sqrt(largest_v) + V(c.eps));
  }

 private:
  template <class V>
  GRADWIRE_INLINE void advance(const Constants& c, V& weight, V grad, V& m, V& v) const {
    if constexpr (Kind == Decay::decoupled) {
      weight *= V(c.shrink);
    } else {
      grad += weight_decay * weight;
    }
    advance_moments(c.beta1, c.beta2, grad, m, v);
  }
};

}  // namespace detail

/// Adam (Kingma and Ba, 2015), as torch.optim.Adam computes it.
using Adam = detail::BasicAdam<detail::Decay::coupled>;

/// Adam with decoupled weight decay (Loshchilov and Hutter, 2019), as torch.optim.AdamW computes it.
using AdamW = detail::BasicAdam<detail::Decay::decoupled>;

}  // namespace gradwire
