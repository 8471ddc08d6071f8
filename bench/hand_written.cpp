#include "hand_written.hpp"

#include <cmath>

void hand_written_adamw(std::span<float> w, std::span<const float> g, std::span<float> m,
                        std::span<float> v) {
  for (std::size_t i = 0; i < w.size(); ++i) {
    m[i] = 0.9f * m[i] + 0.1f * g[i];
    v[i] = 0.999f * v[i] + 0.001f * g[i] * g[i];
    w[i] -= 1e-3f * (m[i] / (std::sqrt(v[i]) + 1e-8f) + 0.01f * w[i]);
  }
}
