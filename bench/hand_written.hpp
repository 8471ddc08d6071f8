#pragma once

#include <span>

/// AdamW as a user would write it, built at -O3 -march=native -fno-math-errno.
void hand_written_adamw(std::span<float> w, std::span<const float> g, std::span<float> m, std::span<float> v);
