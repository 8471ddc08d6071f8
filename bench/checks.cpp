// What the checks of every step cost, beside a dense AdamW step of two ranks on one host: the rolling
// checksum of the weights, and the copy of the buffers. They are timed on their own, after a step has emptied
// the caches, since whole steps vary by more than they take.

#include <algorithm>

#include <cstdio>
#include <gradwire/gradwire.hpp>
#include <string>
#include <vector>

#include "timing.hpp"

namespace gw = gradwire;

namespace {

/// Equal layers, each with a matrix, and a norm that has two vectors of weights and two of statistics.
void measure(gw::AnyBackend& world, std::size_t layers, std::size_t width) {
  const std::size_t count = layers * (width + 2) * width;
  const gw::Buffer<float> weights = world.allocate<float>(count), gradients = world.allocate<float>(count);
  std::ranges::fill(weights, 1.0f);
  std::vector<float> statistics(layers * 2 * width);
  gw::Parameters params;
  std::size_t at = 0;
  for (std::size_t layer = 0; layer < layers; ++layer) {
    for (const std::size_t size : {width * width, width, width}) {
      params.add(std::to_string(at), weights.span().subspan(at, size), gradients.span().subspan(at, size));
      at += size;
    }
    for (const std::size_t i : {2 * layer, 2 * layer + 1})
      params.add_buffer("statistic " + std::to_string(i), std::span(statistics).subspan(i * width, width));
  }
  gw::DataParallel dp(world, params, gw::Dense{}, gw::AdamW{});
  gw::detail::RollingChecksum checksum(params.device(), params.tensors()),
      whole(params.device(), params.tensors(), 1);

  std::vector<double> steps, checks, passes;
  double total = 0;
  for (int repeat = 0; repeat < 200; ++repeat) {
    std::ranges::fill(gradients, 0.5f);
    checks.push_back(timing::seconds_of(world, [&] {
      checksum.add_next(params.device(), params.tensors(), &total);
      params.table()->status().keep_buffers();
    }));
    steps.push_back(timing::seconds_of(world, [&] { dp.step(); }));
  }
  for (int repeat = 0; repeat < 20; ++repeat) {
    dp.step();
    passes.push_back(
        timing::seconds_of(world, [&] { whole.add_next(params.device(), params.tensors(), &total); }));
  }
  const double step = timing::median(steps), check = timing::median(checks);
  if (world.rank() == 0)
    std::printf(
        "%10zu weights in %3zu tensors: step %8.3f ms, checks %6.4f ms, %.2f%%; all weights, %.0f%%\n", count,
        3 * layers, 1e3 * step, 1e3 * check, 100 * check / step, 100 * timing::median(passes) / step);
}

}  // namespace

int main() {
  gw::run_threads(2, [](gw::AnyBackend& world) {
    measure(world, 3, 420);
    measure(world, 54, 680);
    measure(world, 50, 1575);
  });
}
