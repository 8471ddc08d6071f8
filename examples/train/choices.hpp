#pragma once

// What the settings mean in gradwire's terms.

#include <gradwire/optim/adaptive.hpp>
#include <gradwire/optim/any_optimizer.hpp>
#include <gradwire/optim/layerwise.hpp>
#include <gradwire/optim/sgd.hpp>
#include <gradwire/optim/sign_descent.hpp>
#include <gradwire/train/options.hpp>
#include <span>
#include <string>

#include "settings.hpp"

namespace train {

template <gradwire::Device D>
gradwire::BasicAnyOptimizer<float, D> optimizer_named(const std::string& name) {
  namespace gw = gradwire;
  if (name == "adam") return gw::Adam{};
  if (name == "adamw") return gw::AdamW{};
  if (name == "nadam") return gw::NAdam{};
  if (name == "rmsprop") return gw::RmsProp{};
  if (name == "adagrad") return gw::Adagrad{};
  if (name == "lion") return gw::Lion{};
  if (name == "signum") return gw::Signum{};
  if (name == "lamb") return gw::Lamb{};
  if (name == "lars") return gw::Lars{};
  if (name == "lbsgd") return gw::LbSgd{};
  if (name == "sgd") return gw::Sgd{};
  if (name == "nesterov") return gw::Sgd{.momentum = 0.9f, .nesterov = true};  // It takes no momentum of 0.
  throw gw::InvalidArgument("there is no optimizer " + name + ".");
}

template <gradwire::Device D>
gradwire::BasicAnyOptimizer<float, D> optimizer_of(const Settings& settings) {
  auto optimizer = optimizer_named<D>(settings.optimizer);
  optimizer.lr = settings.lr.value_or(optimizer.lr);
  if (settings.momentum) optimizer.momentum = settings.momentum;
  if (settings.weight_decay) optimizer.weight_decay = settings.weight_decay;
  return optimizer;
}

gradwire::TrainerOptions trainer_options(const Settings& settings);

gradwire::TensorOptions tensor_options(const Settings& settings, const std::string& name);

/// A pattern that fits no tensor is a slip of the keyboard.
void require_patterns_used(const Settings& settings, std::span<const gradwire::Tensor> tensors);

}  // namespace train
