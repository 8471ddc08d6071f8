#pragma once

#include <concepts>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <utility>

#include "gradwire/optim/update.hpp"

namespace gradwire {

/// An optimizer chosen at run time, at one indirect call per step. Of its settings, only these three can
/// change.
template <Real T, Device D>
class BasicAnyOptimizer {
 public:
  using ErasedOptimizer = void;

  float lr = 0;
  std::optional<float> momentum;  ///< Or `betas[0]`. Like `weight_decay`, unset if the optimizer has none.
  std::optional<float> weight_decay;

  template <class O>
    requires(!detail::ChosenAtRunTime<O> && Optimizer<O>)
  BasicAnyOptimizer(O optimizer)
      : layout_(&layout_as<O>), update_(&update_as<O, D>), update_on_host_(&update_as<O, Host>) {
    detail::set_knobs(*this, detail::knobs_of(optimizer));
    if constexpr (detail::TakesMatrices<O>) update_matrix_ = &update_matrix_as<O>;
    held_ = std::make_shared<const O>(std::move(optimizer));
    validate();
  }

  // For gradwire's own use.
  void validate() const { static_cast<void>(layout()); }
  [[nodiscard]] detail::Layout layout() const { return layout_(*this); }
  void update(const Host& host, const detail::UpdateJob<T>& job) const { update_on_host_(*this, host, job); }
  void update(const D& device, const detail::UpdateJob<T>& job) const
    requires(!std::same_as<D, Host>)
  {
    update_(*this, device, job);
  }
  /// Only if its layout `takes_matrices`.
  void update_matrix(D& device, const detail::MatrixJob<T>& job) const { update_matrix_(*this, device, job); }

 private:
  template <class On>  // A constraint on this alias crashes clang 14.
  using Update = void (*)(const BasicAnyOptimizer&, const On&, const detail::UpdateJob<T>&);

  template <class O>
  [[nodiscard]] O current() const {
    O optimizer = *static_cast<const O*>(held_.get());
    detail::set_knobs(optimizer, detail::knobs_of(*this));
    return optimizer;
  }

  template <class O>
  static detail::Layout layout_as(const BasicAnyOptimizer& self) {
    const O optimizer = self.template current<O>();
    const detail::Knobs has = detail::knobs_of(optimizer);
    if (self.momentum && !has.momentum) throw InvalidArgument("this optimizer has no momentum to set.");
    if (self.weight_decay && !has.weight_decay)
      throw InvalidArgument("this optimizer has no weight_decay to set.");
    detail::updater(optimizer).validate();
    return detail::updater(optimizer).layout();
  }

  template <class O, Device On>
  static void update_as(const BasicAnyOptimizer& self, const On& device, const detail::UpdateJob<T>& job) {
    detail::updater(self.template current<O>()).update(device, job);
  }

  template <class O>
  static void update_matrix_as(const BasicAnyOptimizer& self, D& device, const detail::MatrixJob<T>& job) {
    detail::updater(self.template current<O>()).update_matrix(device, job);
  }

  std::shared_ptr<const void> held_;  ///< Copies share it, and so allocate nothing.
  detail::Layout (*layout_)(const BasicAnyOptimizer&);
  Update<D> update_;
  Update<Host> update_on_host_;  ///< For its fingerprint.
  void (*update_matrix_)(const BasicAnyOptimizer&, D&, const detail::MatrixJob<T>&) = nullptr;
};

using AnyOptimizer = BasicAnyOptimizer<float, Host>;

}  // namespace gradwire
