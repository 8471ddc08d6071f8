#include "hand_written.hpp"

#include <array>
#include <cmath>
#include <numeric>

namespace {

void update(float& w, float g, float& m, float& v) {
  m = 0.9f * m + 0.1f * g;
  v = 0.999f * v + 0.001f * g * g;
  w -= 1e-3f * (m / (std::sqrt(v) + 1e-8f) + 0.01f * w);
}

}  // namespace

void hand_written_adamw(std::span<float> w, std::span<const float> g, std::span<float> m,
                        std::span<float> v) {
  for (std::size_t i = 0; i < w.size(); ++i) update(w[i], g[i], m[i], v[i]);
}

void hand_written_mean_adamw(std::span<float> w, std::span<float> g, std::span<float> m, std::span<float> v,
                             int ranks) {
  const float share = 1 / static_cast<float>(ranks);
  for (std::size_t i = 0; i < w.size(); ++i) update(w[i], g[i] *= share, m[i], v[i]);
}

double hand_written_norm(std::span<const float> g) {
  std::array<float, 64> sums{};
  std::size_t i = 0;
  for (; i + sums.size() <= g.size(); i += sums.size()) {
    for (std::size_t lane = 0; lane < sums.size(); ++lane) sums[lane] += g[i + lane] * g[i + lane];
  }
  for (; i < g.size(); ++i) sums[0] += g[i] * g[i];
  return std::sqrt(std::accumulate(sums.begin(), sums.end(), 0.0));
}
