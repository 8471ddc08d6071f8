#pragma once

#include <array>
#include <cstddef>

#include "gradwire/optim/optimizer.hpp"

namespace gradwire {

/// Stochastic gradient descent with momentum (Sutskever et al., 2013), as torch.optim.SGD computes it.
struct Sgd {
  float lr = 1e-3f;
  float momentum = 0;
  float dampening = 0;  ///< From a tensor's second update on, even if momentum was turned on later.
  float weight_decay = 0;
  bool nesterov = false;

  static constexpr std::array state{"momentum"};
  auto settings() { return std::tie(dampening, nesterov); }
  [[nodiscard]] std::size_t states_used() const { return momentum == 0 ? 0 : 1; }

  void validate() const {
    detail::require_not_negative("Sgd's momentum", momentum);
    detail::require_not_negative("Sgd's dampening", dampening);
    detail::require_not_negative("Sgd's weight_decay", weight_decay);
    if (nesterov && (momentum == 0 || dampening != 0)) {
      throw InvalidArgument("Sgd's nesterov needs a momentum above 0 and no dampening.");
    }
  }

  template <class V>
  GRADWIRE_INLINE void operator()(const Step& step, V& weight, V grad) const {
    weight -= step.lr * (grad + weight_decay * weight);
  }

  template <class V>
  GRADWIRE_INLINE void operator()(const Step& step, V& weight, V grad, V& velocity) const {
    if (step.has_momentum) {  // Only the decay still needs it.
      const V decay = weight_decay * weight;
      weight -= step.lr * grad;
      grad = decay;
    } else {
      grad += weight_decay * weight;
    }
    velocity = momentum * velocity + (step.t == 1 ? 1 : 1 - dampening) * grad;
    weight -= step.lr * (nesterov ? grad + momentum * velocity : velocity);
  }
};

}  // namespace gradwire
