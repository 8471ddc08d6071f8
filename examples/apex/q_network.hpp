#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <gradwire/gradwire.hpp>
#include <string>

#include "cart_pole.hpp"

namespace apex {

template <std::size_t In, std::size_t Out>
struct Layer {
  using Input = std::array<float, In>;
  using Output = std::array<float, Out>;

  /// A row for each input, and then the biases.
  std::array<float, (In + 1) * Out> weights{}, gradient{};

  void add_to(gradwire::Parameters<>& parameters, const std::string& name, Random& random) {
    for (float& weight : weights) weight = (2 * uniform(random) - 1) / std::sqrt(float{In});
    parameters.add(name, weights, gradient, {In + 1, Out});
  }

  [[nodiscard]] Output forward(const Input& input) const {
    Output output;
    std::copy_n(&weights[In * Out], Out, output.begin());
    for (std::size_t i = 0; i < In; ++i) {
      if (input[i] == 0) continue;
      for (std::size_t o = 0; o < Out; ++o) output[o] += input[i] * weights[i * Out + o];
    }
    return output;
  }

  /// Adds to the gradient. It returns the error before the rectifier that `input` has come through.
  Input backward(const Input& input, const Output& error) {
    Input before{};
    for (std::size_t o = 0; o < Out; ++o) gradient[In * Out + o] += error[o];
    for (std::size_t i = 0; i < In; ++i) {
      if (input[i] == 0) continue;
      for (std::size_t o = 0; o < Out; ++o) gradient[i * Out + o] += input[i] * error[o];
      for (std::size_t o = 0; o < Out; ++o) before[i] += weights[i * Out + o] * error[o];
    }
    return before;
  }
};

/// The return that each action promises. Its head is a dueling one (Wang et al., 2016): the value of the
/// state, and the advantage of pushing to the right.
class QNetwork {
  static constexpr std::size_t width = 64;
  using Hidden = std::array<float, width>;

 public:
  /// What backward needs of forward.
  struct Pass {
    Observation input;
    Hidden first, second;
    std::array<float, 2> values;

    [[nodiscard]] int best() const { return values[1] > values[0] ? 1 : 0; }
    [[nodiscard]] float of(int action) const { return values[static_cast<std::size_t>(action)]; }
  };

  explicit QNetwork(Random& random) {
    first_.add_to(parameters_, "first", random);
    second_.add_to(parameters_, "second", random);
    head_.add_to(parameters_, "head", random);
  }
  QNetwork(const QNetwork&) = delete;
  QNetwork& operator=(const QNetwork&) = delete;
  ~QNetwork() = default;

  [[nodiscard]] Pass forward(const Observation& seen) const {
    const Observation input{seen[0], seen[1], 10 * seen[2], seen[3]};  // All of about the same size.
    const Hidden first = rectified(first_.forward(input)), second = rectified(second_.forward(first));
    const auto [value, advantage] = head_.forward(second);
    return {input, first, second, {value - advantage, value + advantage}};
  }

  /// `error` is the loss's derivative by the value of `action`.
  void backward(const Pass& pass, int action, float error) {
    const Hidden second = head_.backward(pass.second, {error, action == 1 ? error : -error});
    first_.backward(pass.input, second_.backward(pass.first, second));
  }

  void clear_gradients() {
    first_.gradient = {};
    second_.gradient = {};
    head_.gradient = {};
  }

  void take_weights(const QNetwork& other) {
    first_.weights = other.first_.weights;
    second_.weights = other.second_.weights;
    head_.weights = other.head_.weights;
  }

  [[nodiscard]] gradwire::Parameters<>& parameters() { return parameters_; }

 private:
  static Hidden rectified(Hidden values) {
    for (float& value : values) value = std::max(value, 0.0f);
    return values;
  }

  Layer<4, width> first_;
  Layer<width, width> second_;
  Layer<width, 2> head_;
  gradwire::Parameters<> parameters_;
};

/// Of the greedy policy.
inline double mean_return(const QNetwork& network, int episodes, Random& random) {
  double steps = 0;
  for (int episode = 0; episode < episodes; ++episode) {
    CartPole game(random);
    while (!game.over()) game.act(network.forward(game.observation()).best());
    steps += game.steps();
  }
  return steps / episodes;
}

}  // namespace apex
