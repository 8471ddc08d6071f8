#include "network.hpp"

#include "host_engine.hpp"
#include "loss.hpp"
#include "support/checks.hpp"

using enum train::Stage::Kind;
using test::Floats;

namespace {

/// Of three samples: hard, smoothed and mixed.
const Floats targets{1, 0, 0, 0, 0.05f, 0.05f, 0.05f, 0.85f, 0, 0.7f, 0.3f, 0};

/// Every pass draws the same dropout masks.
void check_gradients(const train::Plan& plan, train::Array image) {
  train::HostEngine engine;
  train::Network network(engine, plan, image, 3);
  const Floats images = test::normal(3 * image.row(), 1, 3);
  std::span<float> scores;
  const auto loss = [&] {
    std::mt19937_64 noise(1);  // NOLINT(cert-msc32-c,cert-msc51-cpp)
    scores = network.forward(images, &noise);
    return train::cross_entropy(scores, targets, 4);
  };
  const double here = loss();
  network.backward(scores);
  for (const train::Network::Weight& weight : network.weights()) {
    INFO(weight.name);
    const Floats gradient(weight.gradient.span().begin(), weight.gradient.span().end());
    test::Doubles slopes;
    for (float& value : weight.values.span()) {
      constexpr float step = 1e-3f;
      const float original = std::exchange(value, value + step);
      const double above = loss();
      value = original - step;
      const double below = loss();
      value = original;
      // A step across a kink of relu or pooling leaves only the other side's slope right.
      const double right = (above - here) / double{step}, left = (here - below) / double{step};
      const auto miss = [&](double slope) { return std::abs(slope - double{gradient[slopes.size()]}); };
      slopes.push_back(std::ranges::min({(left + right) / 2, left, right}, {}, miss));
    }
    CHECK(test::distance(gradient, slopes) < 3e-4);
    CHECK(test::distance(gradient, Floats(gradient.size())) > 5e-3);
  }
}

}  // namespace

TEST_CASE("the gradients of linear layers match finite differences") {
  check_gradients({{linear, 7}, {relu}, {linear, 6}, {relu}, {linear, 4}}, {1, 1, 1, 5});
}

TEST_CASE("so do those through convolution, pooling and dropout, on images of odd size with two channels") {
  check_gradients(
      {{convolution, 2}, {pooling}, {relu}, {convolution, 3}, {pooling}, {dropout, 0, 0.25}, {linear, 4}},
      {1, 2, 5, 9});
}

TEST_CASE("a convolution is a cross-correlation with a border of zeros") {
  Floats in{1, 2, 3, 4, 5, 6}, filter{0, 0, 0, 0, 1, 10, 100, 0, 0}, out(6);
  train::HostEngine().convolve({1, 1, 2, 3, in.data()}, {1, 1, 3, 3, filter.data()},
                               {1, 1, 2, 3, out.data()});
  CHECK(out == Floats{21, 432, 503, 54, 65, 6});
}

TEST_CASE("dropout acts only in training") {
  train::HostEngine engine;
  train::Network with(engine, {{linear, 50}, {dropout, 0, 0.5}, {linear, 4}}, {1, 1, 1, 5}, 3);
  train::Network without(engine, {{linear, 50}, {linear, 4}}, {1, 1, 1, 5}, 3);
  const Floats images = test::normal(15, 1);
  std::mt19937_64 noise(1);  // NOLINT(cert-msc32-c,cert-msc51-cpp)
  const std::span<const float> plain = without.forward(images, &noise);
  CHECK(std::ranges::equal(with.forward(images, nullptr), plain));
  CHECK(!std::ranges::equal(with.forward(images, &noise), plain));
}
