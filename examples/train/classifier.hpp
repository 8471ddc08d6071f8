#pragma once

#include <cstdint>
#include <gradwire/gradwire.hpp>
#include <string>
#include <vector>

#include "idx.hpp"
#include "network.hpp"

namespace train {

/// The reference model, pixels-512-256-10, as a `gradwire::Model`.
class Mlp {
 public:
  Mlp(std::size_t pixels, std::uint64_t seed) : network_({pixels, 512, 256, Images::classes}, seed) {
    int number = 0;
    for (Network::Layer& layer : network_.layers()) {
      const std::string name = "fc" + std::to_string(++number);
      parameters_.add(name + ".weight", layer.weight, layer.weight_grad, {layer.outputs, layer.inputs});
      parameters_.add(name + ".bias", layer.bias, layer.bias_grad);
    }
  }
  Mlp(const Mlp&) = delete;
  Mlp& operator=(const Mlp&) = delete;
  ~Mlp() = default;

  gradwire::Parameters<>& parameters() { return parameters_; }

  double train_batch(const Images& images, gradwire::Batch batch) {
    const double loss = evaluate_batch(images, batch).loss;
    network_.backward();
    return loss;
  }

  gradwire::Score evaluate_batch(const Images& images, gradwire::Batch batch) {
    // The mean and the standard deviation of Fashion-MNIST's pixels, on a scale of 0 to 1.
    constexpr float mean = 0.286f, deviation = 0.353f;
    auto input = network_.input(batch.size()).begin();
    labels_.clear();
    for (const std::size_t index : batch) {
      for (const float pixel : images.image(index))
        *input++ = pixel * (1 / (255 * deviation)) - mean / deviation;
      labels_.push_back(images.labels[index]);
    }
    const Network::Outcome outcome = network_.forward(labels_);
    return {.loss = outcome.mean_loss, .correct = outcome.correct};
  }

 private:
  Network network_;
  gradwire::Parameters<> parameters_;
  std::vector<std::uint8_t> labels_;
};

}  // namespace train
