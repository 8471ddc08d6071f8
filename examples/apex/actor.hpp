#pragma once

#include <cmath>
#include <deque>

#include "q_network.hpp"
#include "replay.hpp"

namespace apex {

/// Plays, with its own share of random actions, and cuts what happens into transitions.
class Actor {
 public:
  /// The first of `count` explores most, and the last least.
  Actor(const QNetwork& network, int number, int count, Random& random)
      : network_(&network),
        random_(&random),
        exploration_(std::pow(
            0.4f, 1 + 7.0f * static_cast<float>(number) / static_cast<float>(std::max(count - 1, 1)))),
        game_(random) {}

  Transition next() {
    if (game_.over() && open_.empty()) game_ = CartPole(*random_);
    while (!game_.over() && open_.size() < steps) act();
    Transition transition = open_.front();
    transition.after = game_.observation();
    transition.discount = 1;
    for (std::size_t i = 0; i < open_.size(); ++i) {
      transition.reward += transition.discount * reward;
      transition.discount *= gamma;
    }
    if (game_.failed())
      transition.discount = 0;  // An episode that merely runs out of time still has a future.
    open_.pop_front();

    const QNetwork::Pass after = network_->forward(transition.after);
    transition.error -= transition.reward + transition.discount * after.of(after.best());
    return transition;
  }

 private:
  static constexpr std::size_t steps = 3;
  static constexpr float gamma = 0.99f;
  static constexpr float reward = 0.1f;  ///< Scaled, so that values stay below 10.

  void act() {
    const QNetwork::Pass pass = network_->forward(game_.observation());
    const int action = uniform(*random_) < exploration_ ? static_cast<int>((*random_)() % 2) : pass.best();
    open_.push_back({.before = game_.observation(), .action = action, .error = pass.of(action)});
    game_.act(action);
  }

  const QNetwork* network_;
  Random* random_;
  float exploration_;
  CartPole game_;
  std::deque<Transition> open_;  ///< Those whose n steps are not over.
};

}  // namespace apex
