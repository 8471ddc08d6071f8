#pragma once

#include <algorithm>
#include <array>
#include <gradwire/gradwire.hpp>

#include "q_network.hpp"
#include "replay.hpp"

namespace apex {

/// Double Q-learning (van Hasselt et al., 2016) from a prioritized replay.
class Learner {
 public:
  /// `alone` is a world of this one rank.
  Learner(gradwire::AnyBackend& alone, QNetwork& network, Random& random)
      : network_(&network),
        target_(random),
        random_(&random),
        stepper_(alone, network.parameters(), gradwire::Dense{}, gradwire::Adam{.lr = 5e-4f},
                 {.clip_norm = 1}) {}

  void remember(const Transition& transition) { replay_.add(transition); }
  [[nodiscard]] bool ready() const { return replay_.size() >= 1000; }
  [[nodiscard]] int steps() const { return steps_; }

  void step() {
    if (steps_++ % 100 == 0) target_.take_weights(*network_);
    std::array<Replay::Draw, 64> batch{};
    std::ranges::generate(batch, [&] { return replay_.draw(*random_); });
    const float unit = std::ranges::max(batch, {}, &Replay::Draw::weight).weight * batch.size();
    network_->clear_gradients();
    for (const Replay::Draw& draw : batch) {
      const Transition& transition = replay_[draw.index];
      const QNetwork::Pass pass = network_->forward(transition.before);
      const float future = target_.forward(transition.after).of(network_->forward(transition.after).best());
      const float error = pass.of(transition.action) - (transition.reward + transition.discount * future);
      network_->backward(pass, transition.action, std::clamp(error, -1.0f, 1.0f) * draw.weight / unit);
      replay_.set_error(draw.index, error);
    }
    stepper_.step();
  }

 private:
  QNetwork* network_;
  QNetwork target_;
  Random* random_;
  Replay replay_{1 << 17};
  gradwire::DataParallel<gradwire::AnyBackend, gradwire::Dense, gradwire::Adam> stepper_;
  int steps_ = 0;
};

}  // namespace apex
