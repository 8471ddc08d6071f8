#pragma once

#include <array>
#include <cmath>
#include <numbers>
#include <random>

namespace apex {

using Random = std::mt19937_64;
/// The cart's place and speed, and the pole's angle and its speed.
using Observation = std::array<float, 4>;

inline float uniform(Random& random) { return static_cast<float>(random() >> 40U) * 0x1p-24f; }

/// A pole on a cart (Barto, Sutton and Anderson, 1983), with the limits of Gymnasium's CartPole-v1. Each step
/// earns 1.
class CartPole {
 public:
  static constexpr int longest_episode = 500;

  explicit CartPole(Random& random) {
    for (float& value : state_) value = 0.1f * uniform(random) - 0.05f;
  }

  /// Action 0 pushes the cart to the left, and 1 to the right.
  void act(int action) {
    constexpr float gravity = 9.8f, pole_mass = 0.1f, mass = 1.1f, half_length = 0.5f, seconds = 0.02f;
    const auto [place, speed, angle, spin] = state_;
    const float sine = std::sin(angle), cosine = std::cos(angle);
    const float push = ((action == 1 ? 10.0f : -10.0f) + pole_mass * half_length * spin * spin * sine) / mass;
    const float swing =
        (gravity * sine - cosine * push) / (half_length * (4.0f / 3 - pole_mass * cosine * cosine / mass));
    const float acceleration = push - pole_mass * half_length * swing * cosine / mass;
    state_ = {place + seconds * speed, speed + seconds * acceleration, angle + seconds * spin,
              spin + seconds * swing};
    ++steps_;
  }

  [[nodiscard]] const Observation& observation() const { return state_; }
  [[nodiscard]] int steps() const { return steps_; }
  [[nodiscard]] bool failed() const {
    return std::abs(state_[0]) > 2.4f || std::abs(state_[2]) > std::numbers::pi_v<float> / 15;
  }
  [[nodiscard]] bool over() const { return failed() || steps_ == longest_episode; }

 private:
  Observation state_{};
  int steps_ = 0;
};

}  // namespace apex
