#pragma once

#include <any>
#include <concepts>
#include <span>
#include <string_view>
#include <utility>

#include "gradwire/optim/update.hpp"

namespace gradwire {

/// An optimizer chosen at run time, at one indirect call per step. Of its settings only `lr` can change.
template <Real T, Device D>
class BasicAnyOptimizer {
 public:
  using ErasedOptimizer = void;

  float lr;

  template <detail::Formula O>
    requires Optimizer<O>
  BasicAnyOptimizer(O optimizer)
      : lr(static_cast<float>(optimizer.lr)),
        state_names_(detail::updater(optimizer).state_names()),
        update_(&update_as<O, D>),
        update_on_host_(&update_as<O, Host>) {
    detail::updater(optimizer).validate();
    held_ = std::move(optimizer);
  }

  // For gradwire's own use.
  void validate() const { detail::require_not_negative("the learning rate lr", lr); }
  [[nodiscard]] std::span<const std::string_view> state_names() const { return state_names_; }
  void update(const Host& host, const detail::UpdateJob<T>& job) const { update_on_host_(*this, host, job); }
  void update(const D& device, const detail::UpdateJob<T>& job) const
    requires(!std::same_as<D, Host>)
  {
    update_(*this, device, job);
  }

 private:
  template <Device On>
  using Update = void (*)(const BasicAnyOptimizer&, const On&, const detail::UpdateJob<T>&);

  template <detail::Formula O, Device On>
  static void update_as(const BasicAnyOptimizer& self, const On& device, const detail::UpdateJob<T>& job) {
    O optimizer = std::any_cast<const O&>(self.held_);
    optimizer.lr = self.lr;
    detail::updater(optimizer).update(device, job);
  }

  std::any held_;
  std::span<const std::string_view> state_names_;
  Update<D> update_;
  Update<Host> update_on_host_;  ///< For its fingerprint.
};

using AnyOptimizer = BasicAnyOptimizer<float, Host>;

}  // namespace gradwire
