#pragma once

#include <chrono>
#include <thread>

#include "support/training.hpp"

namespace test {

using AnyServer = gw::ParameterServer<gw::AnyBackend, gw::AnyCodec, gw::AnyOptimizer>;
using AnyElastic = gw::ElasticAveraging<gw::AnyBackend, gw::AnyCodec, gw::AnyOptimizer>;
using AnyLocal =
    gw::LocalSgd<gw::AnyBackend, gw::AnyCodec, gw::AnyOptimizer, float, gw::Host, gw::AnyOptimizer>;
using AnySimulator = gw::Simulator<gw::AnyBackend, gw::AnyCodec, gw::AnyOptimizer>;

/// For what depends on no transport, and runs many times.
inline Worlds of_size(int size) { return {.sizes = {size}, .built_in_only = true, .over_tcp = false}; }

/// Serves if this rank is a server, and returns whether it was.
template <class S>
bool served(S& strategy) {
  if (strategy.is_server()) strategy.serve();
  return strategy.is_server();
}

/// A model whose weights start at random, differently on each rank, and whose gradient depends on them.
struct Bowl : Model<> {
  static constexpr std::size_t count = 1000;

  explicit Bowl(std::size_t seed = 0) : Model({600, 3, 0, 397}) {
    std::ranges::copy(normal(count, seed), w.begin());
  }

  void backward(std::size_t rank, std::size_t step) {
    const Floats noise = gradient_of(rank, step, count);
    for (std::size_t i = 0; i < count; ++i) g[i] = w[i] + noise[i];
  }
};

inline void sleep_ms(int milliseconds) {
  std::this_thread::sleep_for(std::chrono::milliseconds(milliseconds));
}

/// Puts ranks in order: `to` goes on only when `from` has come here.
inline void signal(gw::AnyBackend& world, int from, int to) {
  std::array<int, 1> token{};
  if (world.rank() == from) world.send(token, to);
  if (world.rank() == to) world.recv(token, from);
}

}  // namespace test
