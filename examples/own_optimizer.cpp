// An optimizer of one's own is its settings and its formula. gradwire adds SIMD and sharding.

#include <array>
#include <gradwire/gradwire.hpp>
#include <iostream>
#include <stdexcept>
#include <vector>

namespace gw = gradwire;

/// Quasi-hyperbolic momentum (Ma and Yarats, 2019): steps along a blend of the gradient and its average.
struct Qhm {
  float lr = 0.1f, beta = 0.9f, nu = 0.7f;

  static constexpr std::array state{"average"};

  template <class V>
  GRADWIRE_INLINE void operator()(const gw::Step& step, V& weight, V grad, V& average) const {
    average = beta * average + (1 - beta) * grad;
    weight -= step.lr * ((1 - nu) * grad + nu * average);
  }
};

int main() try {
  gw::run_threads(2, [](gw::Threads& world) {
    std::vector<float> w(1), grad(1);
    gw::Parameters params;
    params.add("w", w, grad);
    gw::DataParallel dp(world, params, gw::Dense{}, Qhm{.lr = 0.5f});
    const float target = world.rank() == 0 ? 1.0f : 5.0f;  // Together they pull toward 3.
    bool applied = false;
    for (int step = 0; step < 300; ++step) {
      grad[0] = w[0] - target;
      applied = dp.step().applied;
    }
    if (!applied) throw std::runtime_error("training has diverged.");
    if (world.rank() == 0) std::cout << "w = " << w[0] << '\n';
  });
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
