// How a member leaves in order: the others first go on without it, and one of them then gets its bequest.

#pragma once

#include <algorithm>
#include <exception>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "gradwire/swarm/sponsor.hpp"

namespace gradwire::detail {

/// Returns the members who go on, once they know that this one has left. There are none if it finds no
/// quorum.
GRADWIRE_COLD inline std::vector<MemberId> leave_membership(Node& node, Seconds silence) {
  using Phase = MembershipProtocol::Phase;
  std::vector<MemberId> rest;
  RunningClock clock(silence);
  for (bool over = false; !over && clock.now() < 3 * silence; node.engine()->pause()) {
    node.use([&] {
      MembershipProtocol& protocol = node.protocol();
      if (protocol.phase() == Phase::member) protocol.leave();
      if (protocol.phase() == Phase::left) rest = protocol.membership().members;
      over = protocol.phase() == Phase::left ? protocol.is_free() : !node.has_quorum();
    });
  }
  return rest;
}

/// Returns whether `heir` has taken it.
GRADWIRE_COLD inline bool hand_down(Node& node, MemberId heir, const Packet& bequest) {
  node.use([&] {
    Contact* const contact = node.correspondent(heir);
    if (contact == nullptr) return;
    contact->letters.clear();
    contact->courier.send({Letter::Kind::bequest, bequest});
  });
  RunningClock clock(longest_stall);
  std::uint64_t moved = 0;
  bool there = true, taken = false;
  for (Seconds moved_at{}; there && !taken && clock.now() - moved_at < longest_stall;
       node.engine()->pause()) {
    node.use([&] {
      const Contact* const contact = node.correspondent(heir);
      there = contact != nullptr;
      taken = there && !contact->letters.empty();
      if (there && std::exchange(moved, contact->courier.moved()) != moved) moved_at = clock.now();
    });
  }
  return taken;
}

/// What a member leaves to another, such as its residual, in parts that have names.
class Estate {
 public:
  void clear() { parts_.clear(); }

  /// A strategy that an exception destroys leaves nothing, since its state may be half of a step's.
  [[nodiscard]] bool takes_parts() const { return std::uncaught_exceptions() == exceptions_; }
  void add(const std::string& name, Packet part) { parts_[name] = std::move(part); }

  /// Leaves the swarm. Bequests that this member has got and not opened are passed on with its own.
  GRADWIRE_COLD void depart(Node& node, Seconds silence) {
    const std::vector<MemberId> rest = leave_membership(node, silence);
    Packet bequest;
    for (auto& [name, part] : parts_) {
      if (part.exhausted()) continue;
      bequest.put_all(name);
      bequest.put_all(part.bytes());
    }
    node.use([&] {
      node.takes_bequests = false;
      for (Packet& inherited : node.bequests) bequest.bytes() += inherited.bytes();
    });
    for (auto heir = rest.begin();
         !bequest.exhausted() && heir != rest.end() && !hand_down(node, *heir, bequest);)
      ++heir;
  }

  GRADWIRE_COLD static void inherit(Packet& bequest, Trainee& heir) {
    while (!bequest.exhausted()) {
      const std::string name = bequest.take_all();
      Packet part(bequest.take_all());
      heir.inherit(name, part);
    }
  }

 private:
  std::map<std::string, Packet> parts_;
  int exceptions_ = std::uncaught_exceptions();
};

}  // namespace gradwire::detail
