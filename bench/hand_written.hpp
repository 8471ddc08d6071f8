#pragma once

#include <span>

/// AdamW as a user would write it, built at -O3 -march=native -fno-math-errno.
void hand_written_adamw(std::span<float> w, std::span<const float> g, std::span<float> m, std::span<float> v);

/// The same after a sum over `ranks`, which it first turns into a mean.
void hand_written_mean_adamw(std::span<float> w, std::span<float> g, std::span<float> m, std::span<float> v,
                             int ranks);

/// In sums that the compiler can keep in vectors.
double hand_written_norm(std::span<const float> g);
