#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <vector>

#include "cart_pole.hpp"

namespace apex {

/// An action and the n steps that it began.
struct Transition {
  Observation before{}, after{};
  int action = 0;
  float reward = 0;    ///< The discounted sum.
  float discount = 0;  ///< Of what comes after, or 0 if the pole fell.
  float error = 0;     ///< Of its value, as the actor saw it.
};

/// Keeps the newest transitions, and draws those with larger errors more often (Schaul et al., 2016).
class Replay {
 public:
  struct Draw {
    std::size_t index;
    /// Undoes a part of the bias. It is in proportion only, so divide by the largest of a batch.
    float weight;
  };

  explicit Replay(std::size_t capacity) : transitions_(capacity), sums_(2 * capacity) {}

  [[nodiscard]] std::size_t size() const { return std::min(added_, transitions_.size()); }
  const Transition& operator[](std::size_t index) const { return transitions_[index]; }

  void add(const Transition& transition) {
    const std::size_t index = added_++ % transitions_.size();
    transitions_[index] = transition;
    set_error(index, transition.error);
  }

  void set_error(std::size_t index, float error) {
    std::size_t node = transitions_.size() + index;
    sums_[node] = std::pow(double{std::abs(error)} + 1e-3, 0.6);
    for (node /= 2; node > 0; node /= 2) sums_[node] = sums_[2 * node] + sums_[2 * node + 1];
  }

  /// It must not be empty.
  [[nodiscard]] Draw draw(Random& random) const {
    double point = double{uniform(random)} * sums_[1];
    std::size_t node = 1;
    while (node < transitions_.size()) {
      node *= 2;
      if (point >= sums_[node] && sums_[node + 1] > 0) point -= sums_[node++];
    }
    return {node - transitions_.size(), static_cast<float>(std::pow(sums_[node], -0.4))};
  }

 private:
  std::vector<Transition> transitions_;
  /// A tree of priorities, in which node i is the sum of 2i and 2i + 1. Its second half are the leaves.
  std::vector<double> sums_;
  std::size_t added_ = 0;
};

}  // namespace apex
