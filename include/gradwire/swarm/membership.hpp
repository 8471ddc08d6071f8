// Who belongs to a swarm, and which of its transactions count. It has no sockets and no clock.
//
// Members number their transactions alike. Each computes one without changing anything that lasts, and votes.
// It is committed once all have voted. When something goes wrong, they freeze, which is to stop voting, and
// choose the next membership by Paxos (Lamport, 1998). That membership says how many transactions count: as
// many as all who stay have voted for. If anybody has seen a commit, all had voted, so it is among those.
//
// Messages may be lost, repeated or overtaken, and `set_reachable` may be wrong. None of that harms
// agreement.

#pragma once

#include <algorithm>
#include <compare>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <utility>
#include <vector>

#include "gradwire/comm/member_id.hpp"
#include "gradwire/core/algorithms.hpp"
#include "gradwire/core/function_ref.hpp"

namespace gradwire::detail {

struct Membership {
  std::uint32_t number = 0;         ///< The founder's first is 1.
  std::uint64_t committed = 0;      ///< The transactions before it.
  std::vector<MemberId> members{};  ///< The oldest first.
  std::vector<MemberId> left{};     ///< Those of the membership before that have left in order.

  bool operator==(const Membership&) const = default;

  /// More than half of the members, or half of them with the oldest. Any two quorums share a member.
  [[nodiscard]] bool is_quorum(FunctionRef<bool(MemberId)> counts) const {
    const std::size_t twice = 2 * count_if(members, counts);
    return twice > members.size() || (twice == members.size() && counts(members.front()));
  }
};

struct Ballot {
  std::uint32_t round = 0;
  MemberId proposer = 0;

  auto operator<=>(const Ballot&) const = default;
};

/// What a member says of itself in every message.
struct Standing {
  std::uint64_t voted = 0;  ///< The last transaction that it has voted for.
  MemberId joiner = 0;      ///< Whom that transaction admits.
  bool frozen = false;
  bool leaving = false;
  bool present = false;    ///< It has come to the next transaction.
  bool impatient = false;  ///< It has waited too long for those who have not.
};

struct MembershipMessage {
  enum class Kind : std::uint32_t { status, prepare, promise, propose, accept, decision };

  struct Head {
    Kind kind = Kind::status;
    std::uint32_t number = 0;  ///< Of the sender's membership.
    Ballot promised{}, accepted{};
    Standing standing{};
  } head;
  Membership value{};  ///< What is decided or proposed, or in a promise what was accepted.
};

class MembershipProtocol {
 public:
  enum class Phase : std::uint8_t { outside, member, left, expelled };
  /// It must not call back.
  using Send = std::function<void(MemberId to, const MembershipMessage&)>;

  /// A change waits for `patience` ticks for a member that is reachable and does not answer.
  MembershipProtocol(MemberId self, int patience, Send send)
      : self_(self), patience_(patience), send_(std::move(send)) {}

  void found() { install({1, 0, {self_}}); }

  [[nodiscard]] Phase phase() const { return phase_; }
  /// The latest that it knows of. Once it has left or is expelled, that is one without it.
  [[nodiscard]] const Membership& membership() const { return membership_; }
  [[nodiscard]] bool may_vote() const { return phase_ == Phase::member && !own_.frozen; }
  /// A transaction that it has voted for is undone if the membership changes before this reaches its number.
  [[nodiscard]] std::uint64_t committed() const { return committed_; }
  /// All who have left in order since it joined.
  [[nodiscard]] const std::set<MemberId>& leavers() const { return leavers_; }

  /// After it has left: whether all members that it can reach know of that.
  [[nodiscard]] bool is_free() const {
    const auto depends = [this](MemberId member) {
      return member != self_ && reaches(member) && !informed_.contains(member);
    };
    return !any_of(membership_.members, depends);
  }

  void set_present(bool present) { own_.present = present; }

  /// Votes for the transaction after the last that is committed. All members give it the same `joiner`.
  void vote(MemberId joiner = 0) {
    own_.voted = committed_ + 1;
    own_.joiner = joiner;
    broadcast(Kind::status);
    react();
  }

  /// Asks for a new membership, because messages of this one may be lost. An `impatient` member asks for one
  /// without those who are not present.
  void disturb(bool impatient = false) {
    own_.impatient = own_.impatient || impatient;
    freeze();
    react();
  }

  void leave() {
    own_.leaving = true;
    disturb();
  }

  void set_reachable(std::span<const MemberId> reachable) {
    const auto is_lost = [&, this](MemberId member) {
      return member != self_ && reaches(member) && !is_in(reachable, member);
    };
    const bool any_lost = any_of(membership_.members, is_lost);
    reachable_.assign(reachable.begin(), reachable.end());
    if (any_lost) freeze();
    react();
  }

  /// Call it at even intervals. It repeats what may have been lost.
  void tick() {
    for (const MemberId member : membership_.members) {
      if (phase_ == Phase::left && !informed_.contains(member)) send(member, Kind::decision, membership_);
    }
    if (phase_ != Phase::member) return;
    if (!all_of(membership_.members, [this](MemberId member) { return reaches(member); })) freeze();
    waited_ += own_.frozen ? 1 : 0;
    proposal_ ? repeat_proposal() : broadcast(Kind::status);
    react();
  }

  void receive(MemberId from, const MembershipMessage& message) {
    handle(from, message);
    react();
  }

 private:
  using Kind = MembershipMessage::Kind;

  struct Proposal {
    Ballot ballot;
    std::map<MemberId, Standing> promises{};
    Ballot highest_accepted{};
    std::optional<Membership> value{};  ///< Until it is `proposed`, the one of that ballot.
    bool proposed = false;
    std::set<MemberId> accepts{};
  };

  [[nodiscard]] bool reaches(MemberId member) const { return member == self_ || is_in(reachable_, member); }

  void send(MemberId to, Kind kind, const Membership& value = {}) {
    MembershipMessage message{{kind, membership_.number, promised_, accepted_ballot_, own_}, value};
    if (to != self_) return send_(to, message);
    if (kind != Kind::status) to_self_.push_back(std::move(message));
  }

  void broadcast(Kind kind, const Membership& value = {}) {
    for (const MemberId member : membership_.members) send(member, kind, value);
  }

  void freeze() {
    if (phase_ == Phase::member && !std::exchange(own_.frozen, true)) broadcast(Kind::status);
  }

  void handle(MemberId from, const MembershipMessage& message) {
    const MembershipMessage::Head& head = message.head;
    if (head.kind == Kind::decision) return learn(from, message.value);
    if (head.number < membership_.number) return send(from, Kind::decision, membership_);
    if (head.number > membership_.number) return send(from, Kind::status);
    if (phase_ != Phase::member || !is_in(membership_.members, from)) return;

    std::uint64_t& voted = votes_[from];
    voted = std::max(voted, head.standing.voted);
    if (head.standing.frozen) freeze();
    if (head.promised > promised_) {
      promised_ = head.promised;
      proposal_.reset();
      waited_ = 0;
    }
    if (head.promised < promised_) {
      if (head.kind == Kind::prepare || head.kind == Kind::propose) send(from, Kind::status);
      return;
    }
    if (head.kind == Kind::prepare) send(from, Kind::promise, accepted_);
    if (head.kind == Kind::propose) {
      accepted_ballot_ = promised_;
      accepted_ = message.value;
      send(from, Kind::accept);
    }
    if (!proposal_) return;
    if (head.kind == Kind::accept) proposal_->accepts.insert(from);
    if (head.kind != Kind::promise || proposal_->proposed) return;
    proposal_->promises[from] = head.standing;
    if (head.accepted > proposal_->highest_accepted) {
      proposal_->highest_accepted = head.accepted;
      proposal_->value = message.value;
    }
  }

  /// A member answers one that has left, who waits for that.
  void learn(MemberId from, const Membership& decided) {
    const bool concerns_it =
        phase_ == Phase::member || (phase_ == Phase::outside && is_in(decided.members, self_));
    if (concerns_it && decided.number > membership_.number) {
      install(decided);
    } else if (phase_ == Phase::member && is_in(decided.left, from)) {
      send(from, Kind::decision, membership_);
    }
    if (phase_ == Phase::left && decided.number >= membership_.number) informed_.insert(from);
  }

  void install(Membership next) {
    const Membership last = std::exchange(membership_, std::move(next));
    const bool stays = is_in(membership_.members, self_);
    phase_ = stays ? Phase::member : own_.leaving ? Phase::left : Phase::expelled;
    if (stays) committed_ = membership_.committed;
    own_ = Standing{.voted = committed_, .leaving = own_.leaving, .present = own_.present};
    promised_ = accepted_ballot_ = {};
    accepted_ = {};
    proposal_.reset();
    to_self_.clear();
    waited_ = 0;
    votes_.clear();
    leavers_.insert(membership_.left.begin(), membership_.left.end());
    for (const MemberId member : membership_.members) {
      votes_[member] = committed_;
      if (!is_in(last.members, member) && member != self_) send(member, Kind::decision, membership_);
    }
    for (const MemberId member : last.members) {
      if (member != self_) send(member, Kind::decision, membership_);
    }
    if (own_.leaving) freeze();
  }

  /// Draws the conclusions from all that has come.
  void react() {
    while (phase_ == Phase::member) {
      votes_[self_] = own_.voted;
      const auto least = std::ranges::min_element(votes_, {}, [](const auto& vote) { return vote.second; });
      committed_ = std::max(committed_, least->second);
      if (own_.joiner != 0 && committed_ == own_.voted) freeze();
      if (own_.frozen) lead();
      if (to_self_.empty()) return;
      for (const MembershipMessage& message : std::exchange(to_self_, {})) handle(self_, message);
    }
  }

  /// The oldest member that it can reach is to propose. If that brings nothing, others try, by their age.
  [[nodiscard]] bool is_due_to_propose() const {
    const std::vector<MemberId>& members = membership_.members;
    const bool another_is_at_it = promised_.proposer != 0 && reaches(promised_.proposer);
    const bool is_oldest =
        *std::ranges::find_if(members, [this](MemberId member) { return reaches(member); }) == self_;
    return (is_oldest && !another_is_at_it) ||
           waited_ > patience_ * (2 + (std::ranges::find(members, self_) - members.begin()));
  }

  void lead() {
    if (!proposal_) {
      if (!is_due_to_propose()) return;
      proposal_ = Proposal{promised_ = {promised_.round + 1, self_}};
      waited_ = 0;
      return repeat_proposal();
    }
    Proposal& proposal = *proposal_;
    if (proposal.proposed) {
      if (membership_.is_quorum([&](MemberId member) { return proposal.accepts.contains(member); }))
        install(proposal.value.value());
      return;
    }
    const auto has_promised = [&](MemberId member) { return proposal.promises.contains(member); };
    const auto is_awaited = [&, this](MemberId member) { return reaches(member) && !has_promised(member); };
    if (!membership_.is_quorum(has_promised) ||
        (waited_ <= patience_ && any_of(membership_.members, is_awaited)))
      return;
    if (!proposal.value) proposal.value = successor(proposal.promises);
    proposal.proposed = true;
    repeat_proposal();
  }

  void repeat_proposal() {
    const Proposal& proposal = proposal_.value();
    proposal.proposed ? broadcast(Kind::propose, proposal.value.value()) : broadcast(Kind::prepare);
  }

  [[nodiscard]] Membership successor(const std::map<MemberId, Standing>& promises) const {
    const auto is_there = [&](MemberId member) {
      return promises.contains(member) && (promises.at(member).present || promises.at(member).leaving);
    };
    const bool drops_absent =
        any_of(promises, [](const auto& promise) { return promise.second.impatient; }) &&
        membership_.is_quorum(is_there);
    Membership next{membership_.number + 1, UINT64_MAX};
    for (const MemberId member : membership_.members) {
      if (!promises.contains(member) || (drops_absent && !is_there(member))) continue;
      const Standing& standing = promises.at(member);
      (standing.leaving ? next.left : next.members).push_back(member);
      if (!standing.leaving) next.committed = std::min(next.committed, standing.voted);
    }
    if (next.members.empty()) return next;
    const MemberId joiner = promises.at(next.members.front()).joiner;
    const auto admits = [&](MemberId member) {
      return promises.at(member).voted == next.committed && promises.at(member).joiner == joiner;
    };
    if (joiner != 0 && all_of(next.members, admits)) next.members.push_back(joiner);
    return next;
  }

  MemberId self_;
  int patience_;
  Send send_;
  Phase phase_ = Phase::outside;
  Membership membership_;
  Standing own_;
  std::uint64_t committed_ = 0;
  std::map<MemberId, std::uint64_t> votes_;  ///< Each member's last.
  std::vector<MemberId> reachable_;
  std::set<MemberId> leavers_;
  std::set<MemberId> informed_;  ///< Those who know that it has left.

  // The choice of the next membership.
  Ballot promised_, accepted_ballot_;
  Membership accepted_;
  std::optional<Proposal> proposal_;  ///< Its ballot is the one that is promised.
  std::vector<MembershipMessage> to_self_;
  int waited_ = 0;  ///< Ticks since the last ballot began.
};

}  // namespace gradwire::detail
