#pragma once

// What the settings of an optimizer mean in gradwire's terms.

#include <gradwire/muon.hpp>
#include <optional>
#include <string>

#include "settings.hpp"

namespace train {

/// `own` has the settings that an `AnyOptimizer` cannot change later.
template <gradwire::Device D>
gradwire::BasicAnyOptimizer<float, D> optimizer_named(const std::string& name, const Settings& own = {}) {
  namespace gw = gradwire;
  const auto with_beta2 = [&](auto optimizer) {
    optimizer.betas[1] = own.beta2.value_or(optimizer.betas[1]);
    return optimizer;
  };
  if (name == "adam") return with_beta2(gw::Adam{});
  if (name == "adamw") return with_beta2(gw::AdamW{});
  if (name == "nadam") return with_beta2(gw::NAdam{});
  if (name == "lion") return with_beta2(gw::Lion{});
  if (name == "lamb") return with_beta2(gw::Lamb{});
  if (name == "muon") {
    return gw::Muon{
        .adjust_lr_fn = gw::Muon::AdjustLr::match_rms_adamw,
        .adamw = with_beta2(gw::Muon::NestedAdamW{.lr_scale = own.adamw_lr_scale.value_or(0.5f)})};
  }
  if (own.beta2) throw gw::InvalidArgument("the optimizer " + name + " has no --beta2.");
  if (name == "rmsprop") return gw::RmsProp{};
  if (name == "adagrad") return gw::Adagrad{};
  if (name == "signum") return gw::Signum{};
  if (name == "lars") return gw::Lars{};
  if (name == "lbsgd") return gw::LbSgd{};
  if (name == "sgd") return gw::Sgd{};
  if (name == "nesterov") return gw::Sgd{.momentum = 0.9f, .nesterov = true};  // It takes no momentum of 0.
  throw gw::InvalidArgument("there is no optimizer " + name + ".");
}

template <gradwire::Device D>
gradwire::BasicAnyOptimizer<float, D> optimizer_of(const Settings& settings) {
  auto optimizer = optimizer_named<D>(settings.optimizer, settings);
  optimizer.lr = settings.lr.value_or(optimizer.lr);
  if (settings.momentum) optimizer.momentum = settings.momentum;
  if (settings.weight_decay) optimizer.weight_decay = settings.weight_decay;
  return optimizer;
}

}  // namespace train
