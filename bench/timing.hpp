#pragma once

#include <algorithm>
#include <chrono>
#include <functional>
#include <gradwire/comm/backend.hpp>
#include <vector>

namespace timing {

inline double seconds_of(const std::function<void()>& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return gradwire::Seconds(std::chrono::steady_clock::now() - start).count();
}

/// Ranks start together, and what they queue on a GPU counts.
inline double seconds_of(gradwire::AnyBackend& world, const std::function<void()>& work) {
  world.wait();
  world.barrier();
  world.barrier();  // A rank that waited long in the first has gone to sleep, and leaves it late.
  return seconds_of([&] {
    work();
    world.wait();
  });
}

inline double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values.at(values.size() / 2);
}

}  // namespace timing
