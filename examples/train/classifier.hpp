#pragma once

#include <cstdint>
#include <gradwire/gradwire.hpp>
#include <random>
#include <string>
#include <vector>

#include "device_engine.hpp"
#include "idx.hpp"
#include "network.hpp"

namespace train {

/// A network as a `gradwire::Model`.
template <gradwire::Device D>
class Classifier {
 public:
  /// It takes images of the size of `like`. Each rank drops other elements.
  Classifier(DeviceEngine<D>& engine, const std::string& model, const Images& like, std::uint64_t seed,
             int rank)
      : network_(engine, plan_of(model, Images::classes), like.height, like.width, seed),
        parameters_(engine.device()),
        noise_(~seed + (static_cast<std::uint64_t>(rank) << 32U)) {
    for (const Network::Weight& weight : network_.weights())
      parameters_.add(weight.name, weight.values.span(), weight.gradient.span(), weight.shape);
  }

  gradwire::Parameters<float, D>& parameters() { return parameters_; }

  double train_batch(const Images& images, gradwire::Batch batch) {
    const double loss = score(images, batch, &noise_).loss;
    network_.backward();
    return loss;
  }

  gradwire::Score evaluate_batch(const Images& images, gradwire::Batch batch) {
    return score(images, batch, nullptr);
  }

 private:
  gradwire::Score score(const Images& images, gradwire::Batch batch, std::mt19937_64* noise) {
    // The mean and the standard deviation of Fashion-MNIST's pixels, on a scale of 0 to 1.
    constexpr float mean = 0.286f, deviation = 0.353f;
    pixels_.resize(batch.size() * images.pixels());
    labels_.clear();
    auto input = pixels_.begin();
    for (const std::size_t index : batch) {
      for (const float pixel : images.image(index))
        *input++ = pixel * (1 / (255 * deviation)) - mean / deviation;
      labels_.push_back(images.labels[index]);
    }
    const Network::Outcome outcome = network_.forward(pixels_, labels_, noise);
    return {.loss = outcome.mean_loss, .correct = outcome.correct};
  }

  Network network_;
  gradwire::Parameters<float, D> parameters_;
  std::mt19937_64 noise_;
  std::vector<float> pixels_;
  std::vector<std::uint8_t> labels_;
};

}  // namespace train
