#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <tuple>
#include <utility>

#include "gradwire/core/checks.hpp"
#include "gradwire/core/device.hpp"
#include "gradwire/device/matrix.hpp"
#include "gradwire/device/pack.hpp"

namespace gradwire {

/// What an optimizer knows about the update of one tensor.
struct Step {
  float lr = 0;        ///< The optimizer's rate times the tensor's `lr_scale`.
  std::int64_t t = 1;  ///< Which update of this tensor it is, counted from 1.
  /// The gradient already has momentum, as under `Dgc`, and must not get it again.
  bool has_momentum = false;
  bool decay = true;  ///< As the tensor was added.
  /// The product of the optimizer's momentum, or `betas[0]`, over the tensor's earlier updates. It is kept
  /// for an optimizer with `needs_momentum_product`, and is 0 where that momentum has never been another.
  double momentum_product = 0;
  /// The steps for which feedback holds a gradient back, on average. It is 99 where 1% of the values travel.
  float lag = 0;
};

/// Over one whole tensor, however it is sharded.
struct Norms {
  double weight;
  double direction;  ///< Of what the optimizer's `direction` returns.
  double clip;       ///< The factor that clipping has put on the gradient.
};

namespace detail {

/// `Step::momentum_product` after one more update. It never rounds to 0, which has its own meaning.
inline double next_momentum_product(double before, double momentum, std::int64_t updates_before) {
  return max((before > 0 ? before : std::pow(momentum, updates_before)) * momentum, 1e-300);
}

/// The first argument of an optimizer's formula.
template <class O>
auto constants_of(const O& optimizer, const Step& step) {
  if constexpr (requires { optimizer.prepare(step); }) {
    return optimizer.prepare(step);
  } else {
    return step;
  }
}

template <class O>
using ConstantsOf = decltype(constants_of(std::declval<const O&>(), Step{}));

template <class V, std::size_t>
using StateArgument = V&;

template <class O, class V, std::size_t... Index>
consteval bool takes_states(std::index_sequence<Index...> /*states*/) {
  return std::invocable<const O&, const ConstantsOf<O>&, V&, V, StateArgument<V, Index>...>;
}

/// The formula can be called as `(step, weight, grad, state...)` with `Count` states.
template <class O, std::size_t Count>
concept UpdatesElement = takes_states<O, Pack<float, Portable>>(std::make_index_sequence<Count>{});

template <class O>
concept Layerwise =
    requires(const O optimizer, ConstantsOf<O> constants) { optimizer.adapt(constants, Norms{}); };

template <class O>
concept ChosenAtRunTime = requires { typename O::ErasedOptimizer; };

template <class O>
concept TakesMatrices = requires(const O optimizer) { optimizer.others(); };

// A compiler names the part of a conjunction that fails, and says little of a disjunction.

template <class O>
concept NamesItsState = ChosenAtRunTime<O> || requires {
  { O::state[0] } -> std::convertible_to<std::string_view>;
};

template <class O>
concept TakesStepWeightGradAndEachState =
    ChosenAtRunTime<O> || TakesMatrices<O> || UpdatesElement<O, O::state.size()>;

}  // namespace detail

/// Settings, the names of the state kept per element, and the update of one element:
///
///     float lr;
///     static constexpr std::array state{"momentum"};
///     template <class V>
///     GRADWIRE_INLINE void operator()(const Step&, V& weight, V grad, V& momentum) const;
///
/// State starts at zero. An optimizer may also have:
///
/// - `weight_decay`, which is 0 for tensors that were added with `.decay = false`.
/// - `prepare(const Step&)`, whose result the formula gets in place of the `Step`.
/// - `states_used()`, with an overload of the formula for that many of the first states. The others then
///   take neither memory nor time.
/// - `direction`, which is called like the formula, on copies, and returns a `V`, together with
///   `adapt(constants, Norms)`, which changes the formula's first argument before the update.
/// - `validate()`, which throws on bad settings.
/// - `settings()`, a `std::tie` of its numbers other than the rate, momentum and decay. Checkpoints keep
///   what a run changes of them, by their places in that list.
/// - a static `name`, by which checkpoints know it. Otherwise they take the name of its type.
/// - a static `needs_momentum_product`; see `Step`.
///
/// A `MatrixOptimizer` is an `Optimizer` too.
template <class O>
concept Optimizer = requires(O& optimizer) { optimizer.lr = 1.0f; } && detail::NamesItsState<O> &&
                    detail::TakesStepWeightGradAndEachState<O> && std::copy_constructible<O>;

namespace detail {

template <class O>
concept Formula = !ChosenAtRunTime<O> && !TakesMatrices<O> && Optimizer<O>;

template <class T, std::size_t>
using StateMatrix = Matrix<T>;

template <class O, class T, class D, std::size_t... Index>
consteval bool takes_state_matrices(std::index_sequence<Index...> /*states*/) {
  return requires(const O optimizer, D& device, Step step, Matrix<T> matrix,
                  StateMatrix<T, Index>... states) {
    optimizer.update_matrix(device, step, matrix, matrix, states...);
  };
}

template <class O, class T, class D>
concept TakesDeviceStepWeightsGradientAndEachState =
    takes_state_matrices<O, T, D>(std::make_index_sequence<O::state.size()>{});

}  // namespace detail

/// An optimizer that needs each hidden matrix whole, as `Muon` does:
///
///     float lr;
///     static constexpr std::array state{"momentum"};
///     void update_matrix(Host&, const Step&, Matrix<float> weights, Matrix<float> gradient,
///                        Matrix<float> momentum) const;
///     AdamW others() const;
///
/// `gradient` is the clipped mean, and may be overwritten. `others` gives the optimizer of vectors,
/// embeddings and heads, with a rate that follows `lr`. It may have `weight_decay`, `validate`, `settings`
/// and `name` like any `Optimizer`. Ranks compare its settings by `settings()`, which should list them all.
template <class O, class T = float, class D = Host>
concept MatrixOptimizer = Optimizer<O> && detail::Formula<decltype(std::declval<const O&>().others())> &&
                          detail::TakesDeviceStepWeightsGradientAndEachState<O, T, D>;

}  // namespace gradwire
