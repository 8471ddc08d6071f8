#pragma once

// What the settings mean in gradwire's terms.

#include <gradwire/core/tensor_table.hpp>
#include <gradwire/train/options.hpp>
#include <span>
#include <string>

#include "settings.hpp"

namespace train {

gradwire::TrainerOptions trainer_options(const Settings& settings);

gradwire::TensorOptions tensor_options(const Settings& settings, const std::string& name);

/// A pattern that fits no tensor is a slip of the keyboard.
void require_patterns_used(const Settings& settings, std::span<const gradwire::Tensor> tensors);

}  // namespace train
