#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <utility>

#include "gradwire/sync/data_parallel.hpp"
#include "gradwire/sync/flat_layout.hpp"

namespace gradwire::detail {

/// One rank's own weights, and an optimizer that steps them alone. They lie in one array of `T` and are
/// copied to the tensors, which are thus free to show other weights for a while.
template <Optimizer O, Real T, Device D>
class LocalModel {
 public:
  /// All ranks of `world` call this together.
  GRADWIRE_COLD LocalModel(AnyBackend& world, const Parameters<T, D>& parameters, O optimizer,
                           const SyncOptions& options)
      : parameters_(parameters),
        guard_(*parameters.table(), parameters.device()),
        layout_(FlatLayout::of(parameters.tensors(), static_cast<std::size_t>(options.dense_below))),
        weights_(device().template allocate<T>(layout_.count)),
        mirror_(tensors_over(weights(), {})),
        alone_(std::make_unique<AnyBackend>(world.split(world.rank()))),
        stepper_(*alone_, mirror_, Dense{}, std::move(optimizer),
                 SyncOptions{.clip_norm = options.clip_norm, .local_clip_norm = options.local_clip_norm}) {
    take_weights();
  }

  StepResult step(const StepOptions& options) {
    return step(options, [&](std::size_t slot) { return parameters_[{slot}].gradient; });
  }

  /// With other gradients than the tensors' own.
  StepResult step(const StepOptions& options, FunctionRef<View(std::size_t slot)> gradient_of) {
    guard_.check(*parameters_.table(), device());
    for (std::size_t i = 0; i < layout_.tensors.size(); ++i) {
      const View gradient = gradient_of(layout_.tensors[i].slot);
      if (!same_view(gradient, mirror_[{i}].gradient))
        mirror_.table()->rebind({i}, mirror_[{i}].weights, gradient);
    }
    return stepper_.step(options);
  }

  void take_weights() {
    parameters_.table()->follow_weights();
    for (const FlatTensor& tensor : layout_.tensors)
      widen(device(), parameters_[{tensor.slot}].weights, tensor.range.of(weights()));
  }

  /// Copies an array that is laid out like `weights` to the tensors.
  void show(std::span<T> flat) const {
    parameters_.table()->follow_weights();
    for (const FlatTensor& tensor : layout_.tensors)
      narrow(device(), tensor.range.of(flat), parameters_[{tensor.slot}].weights);
  }

  /// Tensors with the model's names and shapes, in arrays that are laid out like `weights`.
  GRADWIRE_COLD [[nodiscard]] Parameters<T, D> tensors_over(std::span<T> values, std::span<T> gradients,
                                                            bool scales_rates = true) const {
    Parameters<T, D> tensors(device());
    for (FlatTensor tensor : layout_.tensors) {
      const Tensor& original = parameters_[{tensor.slot}];
      if (!scales_rates) tensor.options.lr_scale = 1;
      tensors.add(original.name, tensor.range.of(values),
                  gradients.empty() ? gradients : tensor.range.of(gradients), original.shape, tensor.options);
    }
    return tensors;
  }

  /// Shows an array that is laid out like `weights`, tensor by tensor.
  GRADWIRE_COLD void visit_array(StateVisitor visit, std::string_view name, std::span<T> flat,
                                 Spread spread) const {
    for (const FlatTensor& tensor : layout_.tensors)
      visit({parameters_[{tensor.slot}].name, name, 0, tensor.range.of(flat), true, spread});
  }

  GRADWIRE_COLD void visit_state(StateVisitor visit) {
    visit_array(visit, "local", weights(), Spread::averaged);
    stepper_.visit_state([&](State state) {
      if (state.name != "optimizer") state.spread = Spread::averaged;
      visit(state);
    });
  }

  [[nodiscard]] std::span<T> weights() const { return weights_.span(); }
  [[nodiscard]] const FlatLayout& layout() const { return layout_; }
  [[nodiscard]] const D& device() const { return parameters_.device(); }
  [[nodiscard]] O& optimizer() { return stepper_.optimizer(); }

 private:
  Parameters<T, D> parameters_;
  TableGuard guard_;
  FlatLayout layout_;
  Buffer<T> weights_;
  Parameters<T, D> mirror_;
  std::unique_ptr<AnyBackend> alone_;
  DataParallel<AnyBackend, Dense, O, T, D> stepper_;
};

}  // namespace gradwire::detail
