#include "network.hpp"

#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <utility>

namespace train {

using enum Stage::Kind;

Plan plan_of(const std::string& model, std::size_t classes) {
  if (model == "mlp") return {{linear, 512}, {relu}, {linear, 256}, {relu}, {linear, classes}};
  // A ReLU after the pooling gives the same result as one before it, for a quarter of the work.
  return {{convolution, 16},  {pooling},     {relu}, {convolution, 32}, {pooling}, {relu},
          {dropout, 0, 0.25}, {linear, 128}, {relu}, {linear, classes}};
}

Network::Network(Engine& engine, const Plan& plan, Array image, std::uint64_t seed)
    : engine_(engine), input_{image} {
  std::mt19937_64 random(seed);
  int linears = 0, convolutions = 0;
  Array shape = input_;
  for (const Stage& stage : plan) {
    const std::size_t weight = weights_.size(), outputs = stage.outputs;
    if (stage.kind == linear) {
      add_weights("fc" + std::to_string(++linears), {outputs, shape.row()}, {outputs, shape.row()}, random);
      shape = {1, outputs};
    } else if (stage.kind == convolution) {
      add_weights("conv" + std::to_string(++convolutions),
                  {outputs, shape.channels, filter_side, filter_side},
                  {outputs, shape.channels, filter_side, filter_side}, random);
      shape.channels = outputs;
    } else if (stage.kind == pooling) {
      shape = {1, shape.channels, shape.height / pool_side, shape.width / pool_side};
    }
    if (shape.size() == 0) {
      throw std::runtime_error("images of " + std::to_string(image.height) + " x " +
                               std::to_string(image.width) +
                               " pixels are too small for this model's pooling.");
    }
    layers_.push_back({stage, weight, {shape}, {shape}, {shape}});
  }
  // Gradients that lie end to end are exchanged without a copy.
  std::size_t count = 0;
  for (const Weight& weight : weights_) count += weight.gradient.size();
  float* next = weight_memory_.emplace_back(engine_.allocate(count)).data();
  for (Weight& weight : weights_) weight.gradient.data = std::exchange(next, next + weight.gradient.size());
}

void Network::add_weights(const std::string& layer, const std::vector<std::size_t>& shape, Array extents,
                          std::mt19937_64& random) {
  const float bound = 1 / std::sqrt(static_cast<float>(extents.row()));
  std::uniform_real_distribution<float> uniform(-bound, bound);
  const Array bias{1, extents.count};
  for (Weight weight : {Weight{layer + ".weight", shape, extents, extents},
                        Weight{layer + ".bias", {extents.count}, bias, bias}}) {
    weight.values.data = weight_memory_.emplace_back(engine_.allocate(weight.values.size())).data();
    on_host_.resize(weight.values.size());
    std::ranges::generate(on_host_, [&] { return uniform(random); });
    engine_.upload(on_host_, weight.values);
    weights_.push_back(std::move(weight));
  }
}

void Network::resize(Batched& array, std::size_t samples) {
  array.count = samples;
  if (array.memory.size() < array.size()) array.memory = engine_.allocate(array.size());
  array.data = array.memory.data();
}

/// Each draw decides four elements.
void Network::draw_mask(Layer& layer, std::mt19937_64* noise) {
  resize(layer.mask, input_.count);
  const double rate = noise == nullptr ? 0 : layer.stage.rate;
  const auto least = static_cast<std::uint64_t>(rate * 0x1p16);
  const auto gain = static_cast<float>(1 / (1 - rate));
  on_host_.resize(layer.mask.size());
  for (std::uint64_t i = 0, bits = 0; i < on_host_.size(); ++i, bits >>= 16U) {
    if (i % 4 == 0 && noise != nullptr) bits = (*noise)();
    on_host_[i] = gain * static_cast<float>((bits & 0xffffU) >= least);
  }
  engine_.upload(on_host_, layer.mask);
}

std::span<float> Network::forward(std::span<const float> images, std::mt19937_64* noise) {
  resize(input_, images.size() / input_.row());
  engine_.upload(images, input_);
  Array in = input_;
  for (Layer& layer : layers_) {
    resize(layer.out, in.count);
    resize(layer.delta, in.count);
    const Array out = layer.out;
    switch (layer.stage.kind) {
      case linear:
        engine_.multiply(in.matrix(), weights_[layer.weight].values.matrix().transposed(), out);
        break;
      case convolution: engine_.convolve(in, weights_[layer.weight].values, out); break;
      case pooling: engine_.pool(in, out); break;
      case relu: engine_.let_through(in, in, out); break;
      case dropout: draw_mask(layer, noise); engine_.multiply_elements(layer.mask, in, out);
    }
    if (layer.stage.outputs > 0) engine_.add_bias(weights_[layer.weight + 1].values, out);
    in = out;
  }
  on_host_.resize(in.size());
  engine_.download(in, on_host_);
  return on_host_;
}

void Network::backward(std::span<const float> score_gradients, const std::function<void(std::size_t)>& done) {
  engine_.upload(score_gradients, layers_.back().delta);
  for (std::size_t i = layers_.size(); i-- > 0;) {
    const Layer& layer = layers_[i];
    const Array in = i == 0 ? input_ : layers_[i - 1].out, delta = layer.delta;
    if (layer.stage.outputs > 0) {
      const Array gradient = weights_[layer.weight].gradient;
      layer.stage.kind == linear ? engine_.multiply(delta.matrix().transposed(), in.matrix(), gradient)
                                 : engine_.filter_gradient(in, delta, gradient);
      engine_.bias_gradient(delta, weights_[layer.weight + 1].gradient);
      for (std::size_t weight = layer.weight + 2; weight > layer.weight && done; --weight) done(weight - 1);
    }
    if (i == 0) break;
    const Array in_delta = layers_[i - 1].delta;
    switch (layer.stage.kind) {
      case linear: engine_.multiply(delta.matrix(), weights_[layer.weight].values.matrix(), in_delta); break;
      case convolution: engine_.convolve_back(weights_[layer.weight].values, delta, in_delta); break;
      case pooling: engine_.pool_back(in, layer.out, delta, in_delta); break;
      case relu: engine_.let_through(in, delta, in_delta); break;
      case dropout: engine_.multiply_elements(layer.mask, delta, in_delta); break;
    }
  }
}

}  // namespace train
