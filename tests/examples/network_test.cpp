#include "network.hpp"

#include "support/checks.hpp"

TEST_CASE("the network's gradients match finite differences") {
  train::Network network({5, 7, 6, 4}, 3);
  const std::vector<std::uint8_t> labels{0, 3, 1};
  std::ranges::copy(test::normal(15, 1), network.input(3).begin());
  network.forward(labels);
  network.backward();
  const auto check = [&](train::Floats& values, const train::Floats& computed) {
    const test::Floats gradient(computed.begin(), computed.end());
    test::Doubles slopes;
    for (float& value : values) {
      constexpr float step = 2e-3f;
      const float original = std::exchange(value, value + step);
      const double above = network.forward(labels).mean_loss;
      value = original - step;
      slopes.push_back((above - network.forward(labels).mean_loss) / double{2 * step});
      value = original;
    }
    CHECK(test::distance(gradient, slopes) < 2e-4);
    CHECK(test::distance(gradient, test::Floats(gradient.size())) > 1e-2);
  };
  for (train::Network::Layer& layer : network.layers()) {
    check(layer.weight, layer.weight_grad);
    check(layer.bias, layer.bias_grad);
  }
}
