#pragma once

#include <cstdint>
#include <random>
#include <vector>

#include "../timing.hpp"
#include "bench.hpp"

namespace perf {

/// Returns the number of wrong elements on rank 0, and 0 on the others.
std::int64_t sweep(const Settings& settings, gw::AnyBackend& world, const Bench& bench);

void advise(const Settings& settings, gw::AnyBackend& world, const Bench& bench);

using timing::seconds_of;

/// Normal, with a deviation of 0.01.
inline std::vector<float> random_gradient(int rank, std::size_t count) {
  std::mt19937 random(static_cast<unsigned>(rank));
  std::normal_distribution<float> normal(0, 0.01f);
  std::vector<float> values(count);
  for (float& value : values) value = normal(random);
  return values;
}

/// One of each kind.
inline std::vector<std::string> usual_codecs() {
  return {"none", "fp16",       "bf16",           "quantize:8",           "quantize:4",
          "sign", "powersgd:4", "topk:0.01+fp16", "owner-topk:0.01+fp16", "dgc:0.001"};
}

}  // namespace perf
