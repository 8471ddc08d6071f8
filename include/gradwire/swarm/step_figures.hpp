#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "gradwire/swarm/node.hpp"

namespace gradwire::detail {

/// `ChangingWorld::sum_on_oldest` among `members`. Only the oldest waits, and for no longer than `patience`.
inline int sum_step_figures(Node& node, std::span<const MemberId> members, std::int64_t step,
                            std::span<double> figures, Seconds patience) {
  int summed = 1;
  if (members.empty()) return summed;
  if (members.front() != node.id()) {
    node.use([&] { node.send(members.front(), {step, {figures.begin(), figures.end()}}); });
    return summed;
  }
  const auto is_done_with = [&](MemberId member) {
    const auto contact = node.contacts().find(member);
    if (contact == node.contacts().end()) return true;
    auto& arrived = contact->second.figures;
    const auto found = std::ranges::find(arrived, step, &StepFigures::step);
    if (found == arrived.end())
      return !node.reaches(member) || !is_in(node.protocol().membership().members, member);
    std::ranges::transform(figures, found->values, figures.begin(), std::plus());
    ++summed;
    arrived.erase(arrived.begin(), found + 1);
    return true;
  };
  std::vector<MemberId> awaited(members.begin() + 1, members.end());
  for (RunningClock clock(patience);; node.engine()->pause()) {
    node.use([&] { std::erase_if(awaited, is_done_with); });
    if (awaited.empty() || clock.now() > patience) return summed;
  }
}

}  // namespace gradwire::detail
