// A plain C++ trainer, which fits y = 2 x0 - 3 x1. The marked lines make it data-parallel.

#include <gradwire/gradwire.hpp>
#include <iostream>
#include <random>
#include <stdexcept>
#include <vector>

namespace gw = gradwire;

void train(gw::AnyBackend& world) {
  std::vector<float> w(2), grad(2);

  gw::Parameters params;                             // <-
  params.add("w", w, grad);                          // <-
  gw::GradientSync sync(world, params, gw::Fp16{});  // <-

  std::mt19937 random(static_cast<unsigned>(world.rank()));  // Each rank sees other samples.
  std::normal_distribution<float> normal;
  bool applied = false;
  for (int step = 0; step < 200; ++step) {
    const float x0 = normal(random), x1 = normal(random);
    const float error = w[0] * x0 + w[1] * x1 - (2 * x0 - 3 * x1);
    grad[0] = error * x0;
    grad[1] = error * x1;

    applied = sync.average().applied;  // <-
    if (!applied) continue;            // <- A gradient was not finite on some rank.

    w[0] -= 0.1f * grad[0];
    w[1] -= 0.1f * grad[1];
  }
  if (!applied) throw std::runtime_error("training has diverged.");
  if (world.rank() == 0) std::cout << "w = " << w[0] << ", " << w[1] << '\n';
}

int main() try { gw::run_threads(4, train); } catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
