#include "network.hpp"

#include "host_engine.hpp"
#include "support/checks.hpp"

using enum train::Stage::Kind;
using test::Floats;

namespace {

const std::vector<std::uint8_t> labels{0, 3, 1};

/// Every pass draws the same dropout masks.
void check_gradients(const train::Plan& plan, std::size_t height, std::size_t width) {
  train::HostEngine engine;
  train::Network network(engine, plan, height, width, 3);
  const Floats images = test::normal(labels.size() * height * width, 1, 3);
  const auto loss = [&] {
    std::mt19937_64 noise(1);  // NOLINT(cert-msc32-c,cert-msc51-cpp)
    return network.forward(images, labels, &noise).mean_loss;
  };
  loss();
  network.backward();
  for (const train::Network::Weight& weight : network.weights()) {
    INFO(weight.name);
    const Floats gradient(weight.gradient.span().begin(), weight.gradient.span().end());
    test::Doubles slopes;
    for (float& value : weight.values.span()) {
      constexpr float step = 1e-3f;
      const float original = std::exchange(value, value + step);
      const double above = loss();
      value = original - step;
      slopes.push_back((above - loss()) / double{2 * step});
      value = original;
    }
    CHECK(test::distance(gradient, slopes) < 3e-4);
    CHECK(test::distance(gradient, Floats(gradient.size())) > 1e-2);
  }
}

}  // namespace

TEST_CASE("the gradients of linear layers match finite differences") {
  check_gradients({{linear, 7}, {relu}, {linear, 6}, {relu}, {linear, 4}}, 1, 5);
}

TEST_CASE("so do those through convolution, pooling and dropout, on images of odd size") {
  check_gradients(
      {{convolution, 2}, {pooling}, {relu}, {convolution, 3}, {pooling}, {dropout, 0, 0.25}, {linear, 4}}, 5,
      9);
}

TEST_CASE("a convolution is a cross-correlation with a border of zeros") {
  Floats in{1, 2, 3, 4, 5, 6}, filter{0, 0, 0, 0, 1, 10, 100, 0, 0}, out(6);
  train::HostEngine().convolve({1, 1, 2, 3, in.data()}, {1, 1, 3, 3, filter.data()},
                               {1, 1, 2, 3, out.data()});
  CHECK(out == Floats{21, 432, 503, 54, 65, 6});
}

TEST_CASE("dropout acts only in training") {
  train::HostEngine engine;
  train::Network with(engine, {{linear, 50}, {dropout, 0, 0.5}, {linear, 4}}, 1, 5, 3);
  train::Network without(engine, {{linear, 50}, {linear, 4}}, 1, 5, 3);
  const Floats images = test::normal(15, 1);
  std::mt19937_64 noise(1);  // NOLINT(cert-msc32-c,cert-msc51-cpp)
  const double plain = without.forward(images, labels, &noise).mean_loss;
  CHECK(with.forward(images, labels, nullptr).mean_loss == plain);
  CHECK(with.forward(images, labels, &noise).mean_loss != plain);
}
