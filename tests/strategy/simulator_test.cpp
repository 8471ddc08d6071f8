// The simulator, and through it the staleness policies, whose order of pushes only it can fix.

#include "support/strategies.hpp"

using test::AnySimulator;
using test::Floats;
using test::of_size;

namespace {

/// The published formulas for one weight, with the loss (w - 1)^2 / 2 and workers that take turns.
double by_the_formulas(gw::Staleness staleness, int workers, int steps) {
  using enum gw::Staleness;
  constexpr double lr = 0.05, mu = 0.5;
  double w = 0, v = 0, s = 0;
  std::vector<double> pulled(static_cast<std::size_t>(workers)), own(pulled.size());
  for (int t = 0; t < steps; ++t) {
    const auto i = static_cast<std::size_t>(t % workers);
    double g = pulled[i] - 1, rate = lr;
    if (staleness == divide_rate) rate /= std::max(std::min(t, workers - 1), 1);
    if (staleness == dc_asgd) g += 0.04 * g * g * (w - pulled[i]);
    if (staleness == dc_asgd_adaptive) {
      s = 0.95 * s + 0.05 * g * g;
      g += 2 / std::sqrt(s + 1e-7) * g * g * (w - pulled[i]);
    }
    if (staleness == gap_aware && t > 0) {
      s = 0.999 * s + 0.001 * v * v;
      g /= 1 + std::abs(w - pulled[i]) / (lr * (std::sqrt(s / (1 - std::pow(0.999, t))) + 1e-8));
    }
    if (staleness == dana) {  // DANA-Zero, which the library does not compute this way.
      own[i] = mu * own[i] + g;
      w -= lr * own[i];
      pulled[i] = w - lr * mu * std::reduce(own.begin(), own.end());
    } else {
      v = mu * v + g;
      pulled[i] = w -= rate * v;
    }
  }
  return pulled[static_cast<std::size_t>((steps - 1) % workers)];
}

/// The delays of some pushes.
std::vector<std::int64_t> delays_of(gw::AnyBackend& world, const gw::SimulationOptions& options, int seed) {
  test::Model model({1});
  AnySimulator simulator(world, model.params, gw::Dense{}, gw::Sgd{}, options, {.asynchronous = true},
                         {.seed = seed});
  std::vector<std::int64_t> delays(2000);
  for (std::int64_t& delay : delays) delay = simulator.step().drift.value().delay;
  CHECK(simulator.time() == doctest::Approx(2000.0 / static_cast<double>(options.workers)).epsilon(0.06));
  return delays;
}

}  // namespace

TEST_CASE("each staleness policy follows its formula") {
  test::on_every_backend(
      [](gw::AnyBackend& world) {
        using enum gw::Staleness;
        for (const gw::Staleness staleness :
             {none, divide_rate, dc_asgd, dc_asgd_adaptive, dana, gap_aware}) {
          INFO(static_cast<int>(staleness));
          test::Model model({1});
          AnySimulator simulator(world, model.params, gw::Dense{}, gw::Sgd{.lr = 0.05f, .momentum = 0.5f},
                                 {.workers = 4}, {.asynchronous = true, .staleness = staleness});
          for (int step = 0; step < 14; ++step) {
            CHECK(simulator.worker() == step % 4);
            model.g[0] = model.w[0] - 1;
            simulator.step();
            simulator.settle();
            CHECK(std::abs(double{model.w[0]} - by_the_formulas(staleness, 4, step + 1)) < 1e-5);
            simulator.unsettle();
          }
        }
      },
      of_size(1));
}

TEST_CASE("simulated delays average the other workers, and depend on the seed alone") {
  test::on_every_backend(
      [](gw::AnyBackend& world) {
        CHECK(delays_of(world, {.workers = 64}, 0).back() == 63);
        const std::vector<std::int64_t> delays = delays_of(world, {8, 0.5}, 1);
        CHECK(static_cast<double>(std::reduce(delays.begin(), delays.end())) / 2000 ==
              doctest::Approx(7).epsilon(0.01));
        CHECK(std::ranges::max(delays) > 14);
        CHECK(delays == delays_of(world, {8, 0.5}, 1));
        CHECK(delays != delays_of(world, {8, 0.5}, 2));
      },
      of_size(1));
}

TEST_CASE("step times have the mean and the spread that were asked for") {
  for (const double spread : {0.1, 1.0, 1.5}) {
    double sum = 0, squares = 0;
    for (std::uint64_t key = 0; key < 40'000; ++key) {
      const double time = gw::detail::gamma_draw(spread, gw::detail::derive(3, key));
      sum += time;
      squares += (time - 1) * (time - 1);
    }
    CHECK(std::abs(sum / 40'000 - 1) < 0.03 * spread);
    CHECK(std::abs(std::sqrt(squares / 40'000) / spread - 1) < 0.03);
  }
}

TEST_CASE("simulated rounds with a backup worker drop a gradient for each update") {
  test::on_every_backend(
      [](gw::AnyBackend& world) {
        test::Model model({1});
        AnySimulator simulator(world, model.params, gw::Dense{}, gw::Sgd{.lr = 1}, {.workers = 4},
                               {.backup_workers = 1});
        int dropped = 0;
        for (int step = 0; step < 40; ++step) {
          model.g[0] = 1;
          dropped += simulator.step().applied ? 0 : 1;
        }
        simulator.settle();
        CHECK(dropped == 10);
        CHECK(model.w[0] == -10);
      },
      of_size(1));
  test::on_every_backend(
      [](gw::AnyBackend& world) {
        test::Model model({1});
        test::check_error<gw::InvalidArgument>(
            [&] { AnySimulator(world, model.params, gw::Dense{}, gw::Sgd{}, {}); }, {"on one rank"});
      },
      of_size(2));
}
