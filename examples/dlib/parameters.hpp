#pragma once

// A network of dlib as gradwire's `Parameters`. It suits any network on the host.

#include <dlib/dnn.h>

#include <gradwire/core/parameters.hpp>
#include <string>
#include <vector>

/// Names each layer's tensor by its place, from "layer0" at the output. dlib allocates weights in the first
/// forward pass and gradients in the first backward pass, so call this after both.
template <class Net>
gradwire::Parameters<> parameters_of(Net& net) {
  std::vector<dlib::tensor*> gradients(Net::num_computational_layers);
  dlib::visit_layer_parameter_gradients(
      net, [&](std::size_t layer, dlib::tensor& gradient) { gradients[layer] = &gradient; });
  gradwire::Parameters<> parameters;
  dlib::visit_layer_parameters(net, [&](std::size_t layer, dlib::tensor& weights) {
    if (weights.size() == 0) return;
    const std::string name = "layer" + std::to_string(layer);
    dlib::tensor& gradient = *gradients[layer];
    if (gradient.size() == 0) throw gradwire::InvalidArgument(name + " has had no backward pass yet.");
    parameters.add(name, {weights.host(), weights.size()}, {gradient.host(), gradient.size()},
                   {weights.num_samples(), weights.k() * weights.nr() * weights.nc()});
  });
  return parameters;
}
