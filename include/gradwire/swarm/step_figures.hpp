#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "gradwire/comm/changing_world.hpp"
#include "gradwire/swarm/node.hpp"

namespace gradwire::detail {

/// `ChangingWorld::sum_over_members` among `members`. It waits for each until its figures have come or a
/// majority has given it up, but no longer than `patience`, and not at all where no majority can be reached.
inline StepSum sum_step_figures(Node& node, std::span<const MemberId> members, std::int64_t step,
                                std::span<double> figures, Seconds patience) {
  StepSum sum;
  std::vector<MemberId> awaited(members.begin(), members.end()), present = awaited;
  std::erase(awaited, node.id());
  if (awaited.empty()) return sum;
  node.use([&] {
    for (const MemberId member : awaited) {
      if (node.reaches(member)) node.send(member, {step, {figures.begin(), figures.end()}});
    }
  });
  const auto has_come = [&](MemberId member) {
    const auto contact = node.contacts().find(member);
    if (contact == node.contacts().end()) return false;
    auto& arrived = contact->second.figures;
    const auto found = std::ranges::find(arrived, step, &StepFigures::step);
    if (found == arrived.end()) return false;
    std::ranges::transform(figures, found->values, figures.begin(), std::plus());
    arrived.erase(arrived.begin(), found + 1);
    return true;
  };
  bool has_quorum = true;
  const auto poll = [&] {
    const Membership& latest = node.protocol().membership();
    sum.members += static_cast<int>(std::erase_if(awaited, has_come));
    has_quorum = node.has_quorum();
    const auto is_given_up = [&](MemberId member) { return has_quorum && !is_in(latest.members, member); };
    std::erase_if(present, [&](MemberId member) { return is_in(awaited, member) && is_given_up(member); });
    std::erase_if(awaited, is_given_up);
  };
  for (RunningClock clock(patience);; node.engine()->pause()) {
    node.use(poll);
    if (awaited.empty() || !has_quorum || clock.now() > patience) break;
  }
  sum.is_oldest = has_quorum && present.front() == node.id();
  return sum;
}

}  // namespace gradwire::detail
