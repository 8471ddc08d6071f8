// The program of docs/tutorial.md. Each weight learns the mean of its samples, which is 3.

#include <gradwire/gradwire.hpp>
#include <gradwire/tcp.hpp>
#include <iostream>
#include <random>
#include <vector>

namespace gw = gradwire;

int main() try {
  gw::Tcp world;  // Connects to the other ranks, if there are any.

  std::vector<float> weights(100'000), grads(weights.size());
  gw::Parameters params;
  params.add("weights", weights, grads);
  gw::DataParallel strategy(world, params, gw::Dense{}, gw::Sgd{.lr = 0.05f});

  std::mt19937 random(static_cast<unsigned>(world.rank()));  // Each rank has its own data.
  std::uniform_real_distribution<float> sample(2, 4);
  while (strategy.steps() < 150) {
    for (std::size_t i = 0; i < weights.size(); ++i) grads[i] = weights[i] - sample(random);  // Backward.
    strategy.step();
  }

  std::cout << "rank " << world.rank() << " of " << world.size() << ": weight " << weights[0] << ", sent "
            << strategy.bytes_sent() / 1000 << " KB\n";
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
