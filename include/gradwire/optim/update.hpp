#pragma once

// Runs an optimizer's formula over ranges of tensors.

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <tuple>
#include <utility>

#include "gradwire/core/copy.hpp"
#include "gradwire/core/random.hpp"
#include "gradwire/core/tensor_table.hpp"
#include "gradwire/core/verdict.hpp"
#include "gradwire/device/arithmetic.hpp"
#include "gradwire/optim/knobs.hpp"
#include "gradwire/optim/name.hpp"

namespace gradwire::detail {

/// A part of one tensor to update.
template <Real T>
struct UpdateRange {
  std::span<T> weights;
  std::span<const T> gradient;
  std::size_t state_offset = 0;
  std::int64_t t = 1;
  TensorOptions options;
  double* squares = nullptr;    ///< Of the whole tensor's weights and direction, in the device's memory.
  double momentum_product = 0;  ///< See `Step`, as for the next.
  float lag = 0;

  /// The part whose states lie in a range of the state arrays.
  [[nodiscard]] UpdateRange only(Range states) const {
    const Range all{state_offset, state_offset + weights.size()}, kept = all.intersect(states);
    const Range part = kept.empty() ? Range{} : kept.within(all);
    return {part.of(weights), part.of(gradient), state_offset + part.begin, t,
            options,          squares,           momentum_product,          lag};
  }
};

/// The updates that one tensor has had. Tensors differ, since one without a gradient sits a step out.
struct UpdateCount {
  std::int64_t steps = 0;
  double momentum_product = 0;  ///< See `Step`.

  /// `momentum` is that of the update, if the optimizer needs the product.
  void advance(std::optional<double> momentum) {
    if (momentum) momentum_product = next_momentum_product(momentum_product, *momentum, steps);
    ++steps;
  }
};

/// What an optimizer's present settings need.
struct Layout {
  std::span<const std::string_view> state_names;
  bool layerwise = false;  ///< A job that measures must come before each update.
  bool needs_momentum_product = false;
  std::string_view (*name)() = nullptr;
  double momentum = 0;              ///< Of the optimizer that updates elements, or 0 if that has none.
  std::uint64_t settings_hash = 0;  ///< Of those that a `Probe` may not show.

  // A `MatrixOptimizer` fills in these, and all above but its name and hash from its other optimizer.
  bool takes_matrices = false;
  std::span<const std::string_view> matrix_state_names{};
};

/// One step's work. Each state is one array, in which every range has its own stretch.
template <Real T>
struct UpdateJob {
  std::span<const UpdateRange<T>> ranges;
  std::span<const std::span<T>> states;
  const Verdict* verdict;     ///< In the device's memory.
  bool has_momentum = false;  ///< See `Step`.
  bool measures = false;      ///< It only adds to each range's `squares`.
};

/// One update of one whole matrix, after a verdict that the host knows.
template <Real T>
struct MatrixJob {
  MatrixShape shape;
  std::span<T> weights, gradient;
  std::span<const std::span<T>> states;
  std::int64_t t = 1;
  TensorOptions options;
  bool has_momentum = false;  ///< See `Step`, as for the next.
  float lag = 0;
};

template <Formula O, Real T>
struct UpdateElement {
  O optimizer;
  ConstantsOf<O> constants;
  const Verdict* verdict;
  const double* squares;
  T clip = 1;

  GRADWIRE_INLINE bool start() {
    clip = static_cast<T>(verdict->clip);
    if constexpr (Layerwise<O>)
      optimizer.adapt(constants, {sqrt(squares[0]), sqrt(squares[1]), verdict->clip});
    return verdict->applied;
  }

  template <Value V, std::same_as<V>... States>
  GRADWIRE_INLINE void operator()(V& weight, const V& gradient, States&... states) const {
    optimizer(constants, weight, clip * gradient, states...);
  }
};

template <Formula O, Real T>
struct MeasureElement : UpdateElement<O, T> {
  template <Value V, std::same_as<V>... States>
  GRADWIRE_INLINE V operator()(V weight, const V& gradient, States... states) const {
    V clipped = static_cast<T>(this->verdict->clip) * gradient;
    const V direction = this->optimizer.direction(this->constants, weight, clipped, states...);
    return direction * direction;
  }
};

template <class O>
concept NeedsMomentumProduct = O::needs_momentum_product;

inline constexpr std::size_t most_states = 8;

template <class O>
inline constexpr auto state_names = [] {
  static_assert(O::state.size() <= most_states, "an optimizer has at most 8 states");
  std::array<std::string_view, O::state.size()> all;
  std::copy(std::begin(O::state), std::end(O::state), all.begin());
  return all;
}();

template <class O>
void validate_settings(const O& optimizer) {
  require_not_negative("the learning rate lr", optimizer.lr);
  if constexpr (requires { optimizer.validate(); }) optimizer.validate();
}

/// The settings as they hold for one tensor.
template <class O>
O for_tensor(O optimizer, const TensorOptions& options) {
  optimizer.lr *= options.lr_scale;
  if constexpr (DecaysWeights<O>) {
    if (!options.decay) optimizer.weight_decay = 0;
  }
  return optimizer;
}

/// A hash of the settings that an optimizer lists.
template <class O>
std::uint64_t hash_of_listed([[maybe_unused]] O optimizer) {
  std::uint64_t hash = 0;
  if constexpr (ListsSettings<O>) {
    const auto hash_of = [](auto... settings) {
      const std::array numbers{0.0, static_cast<double>(settings)...};
      return hash_bytes(array_bytes(numbers));
    };
    hash = std::apply(hash_of, optimizer.settings());
  }
  return hash;
}

/// What a strategy asks of an optimizer. `MatrixUpdater` and `AnyOptimizer` have the same members.
template <Formula O>
struct Updater {
  const O& optimizer;

  void validate() const { validate_settings(optimizer); }

  [[nodiscard]] Layout layout() const {
    std::size_t used = O::state.size();
    if constexpr (requires { optimizer.states_used(); })
      used = std::min<std::size_t>(optimizer.states_used(), used);
    return {std::span(state_names<O>).first(used),
            Layerwise<O>,
            NeedsMomentumProduct<O>,
            &optimizer_name<O>,
            knobs_of(optimizer).momentum.value_or(0),
            hash_of_listed(optimizer)};
  }

  /// `job` has one state per name.
  template <Device D, Real T, std::size_t Count = O::state.size()>
  void update(const D& device, const UpdateJob<T>& job) const {
    if constexpr (UpdatesElement<O, Count>) {
      if (job.states.size() == Count) return run(device, job, std::make_index_sequence<Count>{});
    }
    if constexpr (Count > 0 && requires { optimizer.states_used(); }) {
      update<D, T, Count - 1>(device, job);
    } else {
      throw InvalidArgument(
          text("the optimizer has no formula for the ", job.states.size(), " states it uses."));
    }
  }

 private:
  template <Real T>
  [[nodiscard]] UpdateElement<O, T> element_for(const UpdateJob<T>& job, const UpdateRange<T>& range) const {
    const O local = for_tensor(optimizer, range.options);
    const Step step{static_cast<float>(local.lr), range.t,  job.has_momentum, range.options.decay,
                    range.momentum_product,       range.lag};
    return {local, constants_of(local, step), job.verdict, range.squares};
  }

  template <Device D, Real T, std::size_t... Index>
  void run(const D& device, const UpdateJob<T>& job,
           [[maybe_unused]] std::index_sequence<Index...> states) const {
    const FlushToZero guard;
    if constexpr (Layerwise<O>) {
      if (job.measures) return measure(device, job, states);
    }
    device.side_by_side(job.ranges.size(), [&, this](std::size_t i) {
      const UpdateRange<T>& range = job.ranges[i];
      device.template for_each_if<T>(element_for(job, range), range.weights, range.gradient,
                                     job.states[Index].subspan(range.state_offset, range.weights.size())...);
    });
  }

  template <Device D, Real T, std::size_t... Index>
  void measure(const D& device, const UpdateJob<T>& job, std::index_sequence<Index...> /*states*/) const {
    device.side_by_side(job.ranges.size(), [&, this](std::size_t i) {
      const UpdateRange<T>& range = job.ranges[i];
      accumulate_squares(device, &range.squares[0], read_only(range.weights));
      device.template accumulate<T>(
          &range.squares[1], MeasureElement<O, T>{element_for(job, range)}, read_only(range.weights),
          range.gradient, read_only(job.states[Index].subspan(range.state_offset, range.weights.size()))...);
    });
  }
};

template <Formula O>
Updater<O> updater(const O& optimizer) {
  return {optimizer};
}

/// It leaves ranges of tensors to the optimizer's `others`.
template <TakesMatrices O>
struct MatrixUpdater {
  const O& optimizer;

  void validate() const {
    validate_settings(optimizer);
    updater(optimizer.others()).validate();
  }

  [[nodiscard]] Layout layout() const {
    Layout layout = updater(optimizer.others()).layout();
    layout.name = &optimizer_name<O>;
    layout.takes_matrices = true;
    layout.matrix_state_names = state_names<O>;
    const Knobs knobs = knobs_of(optimizer);
    const std::array numbers{knobs.lr, knobs.momentum.value_or(0), knobs.weight_decay.value_or(0)};
    layout.settings_hash =
        hash_bytes(array_bytes(numbers), derive(layout.settings_hash, hash_of_listed(optimizer)));
    return layout;
  }

  template <Device D, Real T>
  void update(const D& device, const UpdateJob<T>& job) const {
    updater(optimizer.others()).update(device, job);
  }

  template <Device D, Real T>
    requires MatrixOptimizer<O, T, D>
  void update_matrix(D& device, const MatrixJob<T>& job) const {
    run(device, job, std::make_index_sequence<O::state.size()>{});
  }

 private:
  template <Device D, Real T, std::size_t... Index>
  void run(D& device, const MatrixJob<T>& job, std::index_sequence<Index...> /*states*/) const {
    const FlushToZero guard;
    const O local = for_tensor(optimizer, job.options);
    const auto matrix = [&](std::span<T> values) {
      return Matrix<T>{values.data(), job.shape.rows, job.shape.columns};
    };
    local.update_matrix(
        device, Step{static_cast<float>(local.lr), job.t, job.has_momentum, job.options.decay, 0, job.lag},
        matrix(job.weights), matrix(job.gradient), matrix(job.states[Index])...);
  }
};

template <TakesMatrices O>
MatrixUpdater<O> updater(const O& optimizer) {
  return {optimizer};
}

template <ChosenAtRunTime O>
const O& updater(const O& optimizer) {
  return optimizer;
}

/// Shows an optimizer's name, and the settings that schedules drive.
template <Optimizer O>
void visit_settings(O& optimizer, StateVisitor visit) {
  visit_optimizer_name(updater(optimizer).layout().name(), visit);
  visit_knobs(optimizer, visit);
}

}  // namespace gradwire::detail
