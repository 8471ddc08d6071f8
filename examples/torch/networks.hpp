#pragma once

// Four classic image classifiers, scaled down to images of about 32 x 32 pixels.

#include <torch/torch.h>

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

namespace networks {

namespace nn = torch::nn;
using std::int64_t;

struct Settings {
  std::string name = "resnet";
  int64_t channels = 1;
  int64_t classes = 10;
  int64_t blocks = 1;  ///< In each of a residual network's three stages.
  int64_t ghost = 0;   ///< If above 0, batch norm takes its statistics over so many samples at a time.
};

/// Ghost batch norm (Hoffer et al., 2017) keeps the noise of small batches within a large one.
struct Norm : nn::BatchNorm2dImpl {
  Norm(int64_t channels, int64_t ghost_size) : BatchNorm2dImpl(channels), ghost(ghost_size) {}

  torch::Tensor forward(const torch::Tensor& x) {
    if (ghost == 0 || !is_training()) return BatchNorm2dImpl::forward(x);
    std::vector<torch::Tensor> parts = x.split(ghost);
    for (torch::Tensor& part : parts) part = BatchNorm2dImpl::forward(part);
    return torch::cat(parts);
  }

  int64_t ghost;
};

/// Layers, one after another. Unlike `nn::Sequential`, it can be a layer itself.
struct Chain : nn::SequentialImpl {
  using SequentialImpl::SequentialImpl;
  torch::Tensor forward(const torch::Tensor& x) { return is_empty() ? x : SequentialImpl::forward(x); }
};
using Layers = std::shared_ptr<Chain>;

template <class... Modules>
Layers chain(Modules... modules) {
  auto layers = std::make_shared<Chain>();
  (layers->push_back(modules), ...);
  return layers;
}

inline nn::Conv2d convolution(int64_t in, int64_t out, int64_t size, int64_t stride = 1, bool bias = false) {
  return nn::Conv2d(nn::Conv2dOptions(in, out, size).stride(stride).padding(size / 2).bias(bias));
}
inline auto norm(int64_t channels, const Settings& settings) {
  return std::make_shared<Norm>(channels, settings.ghost);
}
inline Layers activated(int64_t in, int64_t out, int64_t size, const Settings& settings, int64_t stride = 1) {
  return chain(convolution(in, out, size, stride), norm(out, settings), nn::ReLU());
}
inline Layers head(int64_t in, const Settings& settings) {
  return chain(nn::AdaptiveAvgPool2d(1), nn::Flatten(), nn::Linear(in, settings.classes));
}

struct Residual : nn::Module {
  Residual(Layers branch_layers, Layers shortcut_layers)
      : branch(register_module("branch", std::move(branch_layers))),
        shortcut(register_module("shortcut", std::move(shortcut_layers))) {}
  // NOLINTNEXTLINE(readability-make-member-function-const): nn::Sequential takes no const forward
  torch::Tensor forward(const torch::Tensor& x) { return branch->forward(x) + shortcut->forward(x); }

  Layers branch, shortcut;
};

/// Szegedy et al., 2015: four branches side by side, each with a quarter of the channels.
struct Mixed : nn::Module {
  Mixed(int64_t in, int64_t out, const Settings& settings) {
    const int64_t part = out / 4;
    for (const Layers& branch : {activated(in, part, 1, settings),
                                 chain(activated(in, part, 1, settings), activated(part, part, 3, settings)),
                                 chain(activated(in, part, 1, settings), activated(part, part, 5, settings)),
                                 chain(nn::MaxPool2d(nn::MaxPool2dOptions(3).stride(1).padding(1)),
                                       activated(in, part, 1, settings))})
      branches.push_back(register_module(std::to_string(branches.size()), branch));
  }

  torch::Tensor forward(const torch::Tensor& x) {
    std::vector<torch::Tensor> parts;
    parts.reserve(branches.size());
    for (const Layers& branch : branches) parts.push_back(branch->forward(x));
    return torch::cat(parts, 1);
  }

  std::vector<Layers> branches;
};

/// `auxiliary`, if there is one, also classifies what `lower` gives, for a second loss.
struct Network : nn::Module {
  Network(Layers lower_layers, Layers upper_layers, Layers auxiliary_layers = nullptr)
      : lower(register_module("lower", std::move(lower_layers))),
        upper(register_module("upper", std::move(upper_layers))) {
    if (auxiliary_layers) auxiliary = register_module("auxiliary", std::move(auxiliary_layers));
  }

  Layers lower, upper, auxiliary;
};

/// He et al., 2016, or twice as wide with the activations first, as in Zagoruyko and Komodakis, 2016.
inline std::shared_ptr<Network> residual_network(const Settings& settings, bool wide) {
  int64_t in = 16;
  const Layers layers =
      wide ? chain(convolution(settings.channels, in, 3)) : activated(settings.channels, in, 3, settings);
  for (int stage = 0; stage < 3; ++stage) {
    const int64_t out = int64_t{wide ? 32 : 16} << stage;
    for (int64_t block = 0; block < settings.blocks; ++block, in = out) {
      const int64_t stride = stage > 0 && block == 0 ? 2 : 1;
      const Layers branch = chain(activated(in, out, 3, settings, stride), convolution(out, out, 3));
      const Layers shortcut = in == out ? chain() : chain(convolution(in, out, 1, stride));
      if (wide) {
        layers->push_back(
            std::make_shared<Residual>(chain(norm(in, settings), nn::ReLU(), branch), shortcut));
      } else {
        layers->push_back(
            chain(std::make_shared<Residual>(chain(branch, norm(out, settings)), shortcut), nn::ReLU()));
      }
    }
  }
  if (wide) layers->push_back(chain(norm(in, settings), nn::ReLU()));
  return std::make_shared<Network>(layers, head(in, settings));
}

/// Krizhevsky et al., 2012.
inline std::shared_ptr<Network> alexnet(const Settings& settings) {
  const auto layer = [](int64_t in, int64_t out, int64_t size) {
    const nn::Conv2d filters = convolution(in, out, size, 1, true);
    nn::init::kaiming_normal_(filters->weight);
    return chain(filters, nn::ReLU());
  };
  const auto pool = [] { return nn::MaxPool2d(nn::MaxPool2dOptions(3).stride(2)); };
  const auto dense = [](int64_t in, int64_t out) {
    return chain(nn::Dropout(), nn::Linear(in, out), nn::ReLU());
  };
  return std::make_shared<Network>(
      chain(layer(settings.channels, 16, 5), pool(), layer(16, 48, 5), pool(), layer(48, 96, 3),
            layer(96, 64, 3), layer(64, 64, 3), nn::AdaptiveMaxPool2d(3)),
      chain(nn::Flatten(), dense(64 * 3 * 3, 256), dense(256, 256), nn::Linear(256, settings.classes)));
}

inline std::shared_ptr<Network> inception(const Settings& settings) {
  const auto mixed = [&](int64_t in, int64_t out) { return std::make_shared<Mixed>(in, out, settings); };
  return std::make_shared<Network>(
      chain(activated(settings.channels, 16, 3, settings, 2), mixed(16, 32), mixed(32, 48)),
      chain(nn::MaxPool2d(2), mixed(48, 64), mixed(64, 96), head(96, settings)),
      chain(activated(48, 32, 1, settings), head(32, settings)));
}

inline std::shared_ptr<Network> make(const Settings& settings) {
  if (settings.name == "alexnet") return alexnet(settings);
  if (settings.name == "inception") return inception(settings);
  return residual_network(settings, settings.name == "wide-resnet");
}

}  // namespace networks
