// A process's way into a swarm. See `Sponsor` for the other side.

#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "gradwire/step/trainee.hpp"
#include "gradwire/swarm/node.hpp"
#include "gradwire/swarm/state_transfer.hpp"

namespace gradwire::detail {

class Applicant {
 public:
  enum class Outcome : std::uint8_t {
    admitted,
    late,         ///< It wanted to be among the founders, and the run has begun.
    interrupted,  ///< Its letters are out of step, so it must start again under another id.
  };

  /// `known` has the addresses of members that it has met under an earlier id.
  Applicant(Node& node, const SwarmSettings& settings, const WaitPolicy& wait_policy,
            std::vector<Address> known)
      : node_(&node),
        settings_(&settings),
        wait_policy_(&wait_policy),
        known_(std::move(known)),
        clock_(wait_policy.timeout) {}

  /// Waits until it can reach every member, and returns whether they are still founding the run.
  GRADWIRE_COLD bool find_run() {
    Seconds call_at{};
    bool founding = false, warned = false;
    std::string obstacle;
    for (bool found = false, lonely = false; !found; node_->engine()->pause()) {
      node_->use([&, this] {
        const std::vector<MemberId>& members = node_->roster().members;
        const auto reaches = [this](MemberId member) { return node_->reaches(member); };
        require_hope();
        found = !members.empty() && std::ranges::all_of(members, reaches);
        lonely = std::ranges::none_of(members, reaches) && !node_->switchboard().is_dialing(Hello::none);
        founding = node_->founding;
        obstacle = node_->switchboard().obstacle();
      });
      const Seconds now = clock_.now();
      if (lonely && now >= call_at) {
        call_at = now + std::clamp(now / 8, Seconds(0.02), Seconds(1));
        call();
      }
      if (found || now < std::min(Seconds(10), wait_policy_->timeout)) continue;
      if (obstacle.empty()) obstacle = unresolved_;
      const std::string trouble =
          text("cannot reach the members of a swarm", obstacle.empty() ? "" : ": ", obstacle, ".");
      if (now > wait_policy_->timeout)
        throw Timeout(text("for ", wait_policy_->timeout.count(), " s a process ", trouble,
                           " Only one with nothing to join founds a run."));
      if (!std::exchange(warned, true)) wait_policy_->warn(Hello::none, text(trouble, " It keeps trying."));
    }
    return founding;
  }

  /// After `find_run`: follows a sponsor until it is a member. A founder has no `trainee`.
  GRADWIRE_COLD Outcome apply(Trainee* trainee) {
    node_->use([&, this] {
      std::vector<MemberId> near = node_->roster().members;
      std::erase_if(near, [this](MemberId member) { return !node_->is_neighbour(member); });
      if (!near.empty()) sponsor_ = near[static_cast<std::size_t>(node_->id()) % near.size()];
    });
    send({Letter::Kind::application, Packet(trainee != nullptr ? trainee->settings().facts() : "")});
    std::uint64_t moved = 0;
    for (Seconds moved_at = clock_.now(); clock_.now() - moved_at < wait_policy_->timeout;) {
      std::optional<Outcome> outcome;
      std::optional<Letter> letter;
      node_->use([&, this] {
        require_hope();
        Contact* const sponsor = node_->correspondent(sponsor_);
        if (node_->protocol().phase() != MembershipProtocol::Phase::outside) {
          outcome = Outcome::admitted;
        } else if (sponsor == nullptr || !is_in(node_->roster().members, sponsor_)) {
          outcome = Outcome::interrupted;
        } else if (trainee == nullptr && !node_->founding) {
          outcome = Outcome::late;
        } else if (!sponsor->letters.empty()) {
          letter = std::move(sponsor->letters.front());
          sponsor->letters.pop_front();
        }
        if (sponsor != nullptr && std::exchange(moved, sponsor->courier.moved()) != moved)
          moved_at = clock_.now();
      });
      if (outcome) return *outcome;
      letter ? read(*letter, trainee) : node_->engine()->pause();
    }
    throw Timeout(text(
        "a newcomer waited for ", wait_policy_->timeout.count(),
        " s for the members of a swarm to come to a step. If they are only slow, raise GRADWIRE_TIMEOUT_S."));
  }

  /// What the sponsor has sent beside the state.
  Packet extras;

 private:
  /// Within `Node::use`.
  void require_hope() const {
    const Membership& roster = node_->roster();
    if (roster.number > 0 && roster.members.empty())
      throw PeerFailure("the run has ended before this process could join it.");
    // Another job may have got the port of one member, which matters only if no other answers.
    const Switchboard& calls = node_->switchboard();
    if (calls.refusal() && node_->contacts().empty() && !calls.is_dialing(Hello::none))
      std::rethrow_exception(calls.refusal());
  }

  /// Each address gets a call of its own, since some may not be members'.
  void call() {
    std::vector<Address> addresses = known_;
    for (const auto& [host, port] : settings_->join) {
      const Resolution found = resolve(host, port);
      if (found.addresses.empty()) unresolved_ = text(in_quotes(host), ": ", found.obstacle);
      addresses.insert(addresses.end(), found.addresses.begin(), found.addresses.end());
    }
    node_->use([&, this] {
      for (const Address& address : addresses)
        node_->switchboard().dial(Hello::none, {&address, 1}, node_->now());
    });
  }

  void send(Letter letter) {
    node_->use([&, this] {
      if (Contact* sponsor = node_->correspondent(sponsor_)) sponsor->courier.send(std::move(letter));
    });
  }

  static std::set<std::string> unpack(Trainee& trainee, Packet& packet) {
    return unpack_state(
        trainee.parameters(), [&](StateVisitor visit) { trainee.visit(visit); }, packet);
  }

  void read(Letter& letter, Trainee* trainee) {
    if (letter.kind == Letter::Kind::digest) {
      extras = Packet(letter.body.take_all());
      Packet wants;
      for (const std::string& key :
           trainee != nullptr ? unpack(*trainee, letter.body) : std::set<std::string>())
        wants.put_all(key);
      return send({Letter::Kind::wants, std::move(wants)});
    }
    if (trainee == nullptr) return;
    if (letter.kind == Letter::Kind::refusal) {
      throw Mismatch(
          text("a newcomer was turned away from a swarm, since they disagree on ",
               Agreement(letter.body.bytes()).difference("the run", trainee->settings(), "the newcomer"),
               ".\nGive it the model and the settings that the run began with."));
    }
    letter.kind == Letter::Kind::record ? trainee->replay(letter.body) : void(unpack(*trainee, letter.body));
    send({Letter::Kind::receipt});
  }

  Node* node_;
  const SwarmSettings* settings_;
  const WaitPolicy* wait_policy_;
  std::vector<Address> known_;
  std::string unresolved_;  ///< Why a name has no address.
  RunningClock clock_;
  MemberId sponsor_ = 0;
};

}  // namespace gradwire::detail
