#pragma once

// Small exchanges among four ranks, of kinds that have gone wrong in other libraries.

#include <array>
#include <string>
#include <vector>

#include "support/checks.hpp"

namespace test {

struct Exchange {
  std::string spec;
  Floats gradient, mean;
  double tolerance = 1e-6;  ///< Relative to the largest of the mean.
  int samples = 1;

  [[nodiscard]] bool gives(const Floats& result) const {
    return distance(result, mean) <= tolerance * distance(mean, Floats(mean.size()));
  }
};

inline std::vector<Exchange> known_exchanges(std::size_t rank) {
  std::vector<Exchange> all{{"topk:0.33", {1, -9, 3}, {0, -9, 0}},
                            {"topk:0.3", Floats(10, 2), {2, 2, 2, 0, 0, 0, 0, 0, 0, 0}},
                            {"topk:0.01", {1, 2, 3, 7, 4, 5, 6}, {0, 0, 0, 7, 0, 0, 0}},
                            {"threshold:1", Floats(50, 0.25f), Floats(50)},
                            {"threshold:1+fp16", Floats(50, rank == 0 ? 4.0f : 0.25f), Floats(50, 1)}};
  // With these, every value travels.
  for (const std::string spec : {"none", "fp16", "bf16", "quantize:8", "quantize:4", "quantize:2", "sign",
                                 "topk:1+quantize:8", "threshold:0", "dgc:1:0.9", "powersgd:2"}) {
    const double tolerance = spec == "bf16" ? 0x1p-7 : 1e-5;
    // One value, fewer than ranks, a prime number of them, and a matrix.
    for (const auto& [count, value] : {std::pair{1U, 30'000.0f}, {3U, 100.0f}, {97U, 0.0f}, {400U, 3.5f}})
      all.push_back({spec, Floats(count, value), Floats(count, value), tolerance});
    all.push_back({spec, Floats(400, std::array{1.0f, 68.0f, nan(), nan()}.at(rank)), Floats(400, 4),
                   spec == "fp16" ? 1e-3 : tolerance, std::array{64, 3, 0, 0}.at(rank)});
  }
  return all;
}

}  // namespace test
