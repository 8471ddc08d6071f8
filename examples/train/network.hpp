#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <random>
#include <span>
#include <string>
#include <vector>

#include "engine.hpp"

namespace train {

/// One layer of a plan.
struct Stage {
  enum class Kind : std::uint8_t { linear, convolution, pooling, relu, dropout };

  Kind kind;
  std::size_t outputs = 0;  ///< Of a linear layer or a convolution.
  double rate = 0;          ///< The share that dropout drops.
};

using Plan = std::vector<Stage>;

/// The plan of "mlp" or "convnet".
Plan plan_of(const std::string& model, std::size_t classes);

/// Layers in an engine's memory. Weights and dropout masks are drawn on the host, so they are the same on
/// every engine.
class Network {
 public:
  /// Names and layouts are torch.nn's, such as "conv1.weight" and "fc2.bias".
  struct Weight {
    std::string name;
    std::vector<std::size_t> shape;
    Array values, gradient;
  };

  /// Weights start as torch.nn's do: uniform within 1 / sqrt(inputs).
  Network(Engine& engine, const Plan& plan, Array image, std::uint64_t seed);

  /// Returns a row of scores for each image, until the next call. Dropout draws from `noise`, and without
  /// that it drops nothing.
  std::span<float> forward(std::span<const float> images, std::mt19937_64* noise);
  /// Sets the gradients, from those of the last forward's scores. `done` hears of each of `weights()` in
  /// turn.
  void backward(std::span<const float> score_gradients, const std::function<void(std::size_t)>& done = {});

  [[nodiscard]] const std::vector<Weight>& weights() const { return weights_; }

 private:
  /// An array with a row for each sample.
  struct Batched : Array {
    gradwire::Buffer<float> memory{};
  };

  struct Layer {
    Stage stage;
    std::size_t weight = 0;  ///< Its place in `weights_`, before its bias.
    Batched out{}, delta{}, mask{};
  };

  void add_weights(const std::string& layer, const std::vector<std::size_t>& shape, Array extents,
                   std::mt19937_64& random);
  void resize(Batched& array, std::size_t samples);
  void draw_mask(Layer& layer, std::mt19937_64* noise);

  Engine& engine_;
  std::vector<Weight> weights_;
  std::vector<gradwire::Buffer<float>> weight_memory_;
  Batched input_;
  std::vector<Layer> layers_;
  std::vector<float> on_host_;
};

}  // namespace train
