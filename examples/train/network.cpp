#include "network.hpp"

#include <Eigen/Core>
#include <cmath>
#include <random>

namespace train {
namespace {

/// Eigen is column-major, so a sample is a column and a layer's weight is seen transposed.
Eigen::Map<Eigen::MatrixXf> matrix(Floats& values, std::size_t rows, std::size_t columns) {
  if (values.size() < rows * columns) values.resize(rows * columns);
  return {values.data(), static_cast<Eigen::Index>(rows), static_cast<Eigen::Index>(columns)};
}

Eigen::Map<Eigen::VectorXf> column(Floats& values) {
  return {values.data(), static_cast<Eigen::Index>(values.size())};
}

}  // namespace

Network::Network(const std::vector<std::size_t>& widths, std::uint64_t seed)
    : values_(widths.size()), deltas_(widths.size() - 1) {
  std::mt19937_64 random(seed);
  for (std::size_t i = 0; i + 1 < widths.size(); ++i) {
    const Floats weight(widths[i] * widths[i + 1]), bias(widths[i + 1]);
    Layer& layer = layers_.emplace_back(Layer{widths[i], widths[i + 1], weight, bias, weight, bias});
    const float bound = 1 / std::sqrt(static_cast<float>(layer.inputs));
    std::uniform_real_distribution<float> uniform(-bound, bound);
    for (float& value : layer.weight) value = uniform(random);
    for (float& value : layer.bias) value = uniform(random);
  }
}

std::span<float> Network::input(std::size_t samples) {
  samples_ = samples;
  values_[0].resize(layers_[0].inputs * samples);
  return values_[0];
}

Network::Outcome Network::forward(std::span<const std::uint8_t> labels) {
  for (std::size_t i = 0; i < layers_.size(); ++i) {
    Layer& layer = layers_[i];
    auto out = matrix(values_[i + 1], layer.outputs, samples_);
    out.colwise() = column(layer.bias);
    out.noalias() += matrix(layer.weight, layer.inputs, layer.outputs).transpose() *
                     matrix(values_[i], layer.inputs, samples_);
    if (i + 1 < layers_.size()) out = out.cwiseMax(0.0f);
  }
  return cross_entropy(labels);
}

Network::Outcome Network::cross_entropy(std::span<const std::uint8_t> labels) {
  const auto logits = matrix(values_.back(), layers_.back().outputs, samples_);
  auto deltas = matrix(deltas_.back(), layers_.back().outputs, samples_);
  Outcome outcome;
  for (Eigen::Index sample = 0; sample < logits.cols(); ++sample) {
    const std::uint8_t label = labels[static_cast<std::size_t>(sample)];
    Eigen::Index best = 0;
    const float top = logits.col(sample).maxCoeff(&best);
    // Smaller probabilities add nothing, and their products would be slow subnormals.
    auto delta = deltas.col(sample);
    delta = (logits.col(sample).array() - top).max(-40.0f).exp();
    const float sum = delta.sum();
    outcome.mean_loss += double{std::log(sum) + top - logits(label, sample)} / static_cast<double>(samples_);
    outcome.correct += best == label ? 1 : 0;
    delta /= sum;
    delta(label) -= 1;
  }
  deltas /= static_cast<float>(samples_);
  return outcome;
}

void Network::backward() {
  for (std::size_t i = layers_.size(); i-- > 0;) {
    Layer& layer = layers_[i];
    const auto in = matrix(values_[i], layer.inputs, samples_);
    const auto delta = matrix(deltas_[i], layer.outputs, samples_);
    matrix(layer.weight_grad, layer.inputs, layer.outputs).noalias() = in * delta.transpose();
    column(layer.bias_grad).noalias() = delta.rowwise().sum();
    if (i == 0) break;
    auto earlier = matrix(deltas_[i - 1], layer.inputs, samples_);
    earlier.noalias() = matrix(layer.weight, layer.inputs, layer.outputs) * delta;
    earlier = (in.array() > 0).select(earlier, 0.0f);
  }
}

}  // namespace train
