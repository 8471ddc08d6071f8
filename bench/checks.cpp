// What the checks of every step cost, beside a dense AdamW step of two ranks on one host. The checksum of a
// slice and the copy of the buffers are timed on their own, after a step has emptied the caches, since whole
// steps vary by more than they take. The comparison of sharded weights is the difference of two whole steps.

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
  gw::DataParallel unchecked(world, params, gw::Dense{}, gw::AdamW{}, {.check_weights = false});
  gw::Host host;
  gw::detail::RollingChecksum checksum(host, params.tensors());

  std::vector<double> steps, bare_steps, slices;
  double total = 0;
  for (int repeat = 0; repeat < (count < 1'000'000 ? 1000 : 40); ++repeat) {
    std::ranges::fill(gradients, 0.5f);
    slices.push_back(timing::seconds_of(world, [&] {
      checksum.add_next(host, params.tensors(), &total);
      params.table()->status().keep_buffers();
    }));
    steps.push_back(timing::seconds_of(world, [&] { dp.step(); }));
    std::ranges::fill(gradients, 0.5f);
    bare_steps.push_back(timing::seconds_of(world, [&] { unchecked.step(); }));
  }
  const double step = timing::median(steps), bare = timing::median(bare_steps);
  if (world.rank() == 0)
    std::printf("%10zu weights in %3zu tensors: step %8.3f ms, slice %.2f%%, all checks %.3f ms, %.0f%%\n",
                count, 3 * layers, 1e3 * step, 100 * timing::median(slices) / step, 1e3 * (step - bare),
                100 * (step - bare) / step);
}

}  // namespace

int main() {
  gw::run_threads(2, [](gw::AnyBackend& world) {
    measure(world, 3, 420);
    measure(world, 54, 680);
    measure(world, 50, 1575);
  });
}
