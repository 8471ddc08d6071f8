#pragma once

// The door to LibTorch: a module's tensors as `Parameters`, and a module as a `Model`.

#include "gradwire/gradwire.hpp"
#include "gradwire/torch/model.hpp"
#include "gradwire/torch/optimizer_state.hpp"
#include "gradwire/torch/parameters.hpp"
