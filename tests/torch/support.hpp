#pragma once

#include <torch/torch.h>

#undef CHECK  // LibTorch has one of its own.

#include <gradwire/torch.hpp>

#include "support/checks.hpp"

namespace test {

/// The same values for the same seed, whatever other threads draw.
inline at::Tensor noise(at::IntArrayRef sizes, int seed) {
  Floats values =
      normal(static_cast<std::size_t>(c10::multiply_integers(sizes)), static_cast<std::uint64_t>(seed));
  return torch::tensor(values).view(sizes);
}

/// It has all that makes a module awkward: a tied weight, buffers, and parameters that only some ranks use or
/// none.
struct Net : torch::nn::Module {
  explicit Net(int seed = 0) {
    register_parameter("tied", hidden->weight);
    const torch::NoGradGuard no_grad;
    for (const at::Tensor& weights : parameters()) weights.copy_(0.3 * noise(weights.sizes(), ++seed));
  }

  at::Tensor loss(int batch) {
    const at::TensorOptions like = head->weight.options();
    at::Tensor x = norm(convolution(noise({4, 3, 4, 4}, 100 + batch).to(like))).tanh().flatten(1);
    x = torch::matmul(hidden(x).tanh(), hidden->weight);
    if (batch % 3 == 0) x = x * sometimes;
    return (head(x) - noise({4, 2}, 200 + batch).to(like)).square().mean();
  }

  torch::nn::Conv2d convolution = register_module("convolution", torch::nn::Conv2d(3, 4, 3));
  torch::nn::BatchNorm2d norm = register_module("norm", torch::nn::BatchNorm2d(4));
  torch::nn::Linear hidden = register_module("hidden", torch::nn::Linear(16, 8));
  torch::nn::Linear head = register_module("head", torch::nn::Linear(16, 2));
  at::Tensor sometimes = register_parameter("sometimes", torch::ones(16));
  at::Tensor never = register_parameter("never", torch::ones(5));
  at::Tensor mask = register_buffer("mask", torch::ones(3, torch::kBool));
};

inline at::Tensor flat(const torch::nn::Module& module) {
  std::vector<at::Tensor> parts;
  for (const at::Tensor& weights : module.parameters())
    parts.push_back(weights.detach().flatten().to(torch::kCPU, torch::kDouble));
  return torch::cat(parts);
}

inline double distance(const at::Tensor& a, const at::Tensor& b) {
  return (a - b).abs().max().item<double>();
}

inline void to_channels_last(torch::nn::Conv2d& convolution) {
  convolution->weight.set_data(convolution->weight.detach().contiguous(at::MemoryFormat::ChannelsLast));
}

inline constexpr int steps = 5;
inline constexpr gw::Sgd our_sgd{.lr = 0.1f, .momentum = 0.9f, .weight_decay = 0.01f};

/// The same as `our_sgd`, over each tied weight once.
inline torch::optim::SGD torch_sgd(const Net& net) {
  std::vector<at::Tensor> weights;
  for (const auto& item : net.named_parameters()) {
    if (item.key() != "tied") weights.push_back(item.value());
  }
  return torch::optim::SGD(weights, torch::optim::SGDOptions(0.1).momentum(0.9).weight_decay(0.01));
}

/// What LibTorch alone makes of `Net`, when each step takes the mean over so many batches.
inline at::Tensor trained_alone(int batches) {
  Net net;
  torch::optim::SGD optimizer = torch_sgd(net);
  for (int step = 0; step < steps; ++step) {
    optimizer.zero_grad();
    for (int batch = 0; batch < batches; ++batch) (net.loss(step * batches + batch) / batches).backward();
    optimizer.step();
  }
  return flat(net);
}

}  // namespace test
