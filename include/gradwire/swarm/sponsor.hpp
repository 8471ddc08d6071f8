// A member's part in bringing one newcomer up to date.
//
// 1. It sends a snapshot of the state, and then a record of each step, while training goes on.
// 2. Once the newcomer has nearly caught up, the members wait at the start of a step.
// 3. It sends a digest, and then whatever the newcomer does not have right, such as weights that the program
//    has written between steps.

#pragma once

#include <algorithm>
#include <set>
#include <string>
#include <utility>

#include "gradwire/step/trainee.hpp"
#include "gradwire/swarm/backlog.hpp"
#include "gradwire/swarm/node.hpp"
#include "gradwire/swarm/state_transfer.hpp"

namespace gradwire::detail {

/// A process that is reachable, and neither sends nor takes a letter's bytes for so long, is given up.
inline constexpr Seconds longest_stall{30};

class Sponsor {
 public:
  enum class Entry : std::uint8_t { under_way, done, failed };

  explicit Sponsor(WaitPolicy wait_policy) : wait_policy_(std::move(wait_policy)) {}

  /// Within `Node::use`.
  static bool has_applicant(Node& node) { return applicant_at(node) != node.contacts().end(); }

  [[nodiscard]] bool wants_records() const { return backlog_.has_snapshot() && !has_sent_digest_; }

  /// At the start of a step, or among founders without a `trainee`.
  GRADWIRE_COLD void take_application(Node& node, Trainee* trainee) {
    node.use([&, this] {
      const auto applicant = applicant_at(node);
      if (newcomer_ != 0 || applicant == node.contacts().end()) return;
      Contact& contact = applicant->second;
      const std::string settings = std::move(contact.letters.front().body.bytes());
      contact.letters.pop_front();
      if (settings.empty() != (trainee == nullptr)) return;  // It has heard by now that the run has begun.
      if (trainee == nullptr || settings == trainee->settings().facts()) {
        newcomer_ = applicant->first;
      } else {
        contact.courier.send({Letter::Kind::refusal, Packet(trainee->settings().facts())});
      }
    });
    if (newcomer_ == 0 || trainee == nullptr || !trainee->replays() || backlog_.has_snapshot()) return;
    Packet snapshot = pack(*trainee, [](const State& /*state*/) { return Packing::whole; });
    backlog_.add_snapshot(snapshot.bytes().size());
    send(node, {Letter::Kind::snapshot, std::move(snapshot)});
  }

  void record(Node& node, Packet step) {
    backlog_.add(step.bytes().size());
    send(node, {Letter::Kind::record, std::move(step)});
  }

  /// Within `Node::use`: the newcomer for whom the members should wait now, if any.
  MemberId ready(Node& node) {
    if (newcomer_ == 0 || !read_letters(node)) return 0;
    return backlog_.is_short() || backlog_.is_hopeless() ? newcomer_ : 0;
  }

  /// Goes on with the entry of `newcomer` for a moment. The first call asks `extras` for what else it is to
  /// get.
  GRADWIRE_COLD Entry hand_over(Node& node, MemberId newcomer, Trainee* trainee, FunctionRef<Packet()> extras,
                                int rank) {
    if (newcomer != newcomer_) return Entry::failed;
    if (!std::exchange(has_sent_digest_, true)) {
      if (backlog_.is_hopeless())
        wait_policy_.warn(rank, "a newcomer cannot catch up with the run, so the members wait for it.");
      send_digest(node, trainee, extras());
    }
    for (const Seconds end = clock_.now() + Seconds(0.5); clock_.now() < end; node.engine()->pause()) {
      node.use([&, this] {
        if (read_letters(node) && clock_.now() - moved_at_ > longest_stall) give_up(node);
      });
      if (newcomer_ == 0) return Entry::failed;
      if (!wants_) continue;
      if (wants_->empty() && backlog_.empty()) return Entry::done;
      if (!wants_->empty() && trainee != nullptr) send_patch(node, *trainee, rank);
    }
    return Entry::under_way;
  }

  void finish() { *this = Sponsor(wait_policy_); }

 private:
  static std::map<MemberId, Contact>::iterator applicant_at(Node& node) {
    return std::ranges::find_if(node.contacts(), [](const auto& entry) {
      const std::deque<Letter>& letters = entry.second.letters;
      return !letters.empty() && letters.front().kind == Letter::Kind::application;
    });
  }

  static Packet pack(Trainee& trainee, FunctionRef<Packing(const State&)> packing_of) {
    return pack_state(
        trainee.parameters(), [&](StateVisitor visit) { trainee.visit(visit); }, packing_of);
  }

  void send(Node& node, Letter letter) {
    node.use([&, this] {
      if (Contact* contact = node.correspondent(newcomer_)) contact->courier.send(std::move(letter));
    });
    moved_at_ = clock_.now();
  }

  void send_digest(Node& node, Trainee* trainee, Packet digest) {
    constexpr std::size_t small = 256;
    const auto packing_of = [](const State& state) {
      if (state.values.bytes().size() <= small) return Packing::whole;
      return state.spread == Spread::same ? Packing::hashed : Packing::not_at_all;
    };
    Packet letter;
    letter.put_all(digest.bytes());
    if (trainee != nullptr) letter.bytes() += pack(*trainee, packing_of).bytes();
    send(node, {Letter::Kind::digest, std::move(letter)});
  }

  void send_patch(Node& node, Trainee& trainee, int rank) {
    const std::set<std::string> keys = std::exchange(wants_.value(), {});
    Packet patch = pack(trainee, [&](const State& state) {
      return keys.contains(key_of(state)) ? Packing::whole : Packing::not_at_all;
    });
    if (patch.bytes().size() > 1 << 20)
      wait_policy_.warn(rank, text("the members wait while a newcomer gets ", patch.bytes().size() >> 20U,
                                   " MiB that it cannot replay."));
    backlog_.add(patch.bytes().size());
    send(node, {Letter::Kind::patch, std::move(patch)});
  }

  /// Returns whether the newcomer is still there.
  bool read_letters(Node& node) {
    Contact* const contact = node.correspondent(newcomer_);
    if (contact == nullptr) {
      give_up(node);
      return false;
    }
    if (std::exchange(moved_, contact->courier.moved()) != moved_) moved_at_ = clock_.now();
    for (; !contact->letters.empty(); contact->letters.pop_front()) {
      Letter& letter = contact->letters.front();
      if (letter.kind == Letter::Kind::receipt) {
        backlog_.confirm_oldest();
      } else if (letter.kind == Letter::Kind::wants) {
        for (wants_.emplace(); !letter.body.exhausted();) wants_->insert(letter.body.take_all());
      }
    }
    return true;
  }

  void give_up(Node& node) {
    node.forget(newcomer_);
    finish();
  }

  WaitPolicy wait_policy_;
  RunningClock clock_{longest_stall};
  MemberId newcomer_ = 0;
  Backlog backlog_;
  bool has_sent_digest_ = false;
  std::optional<std::set<std::string>> wants_;
  std::uint64_t moved_ = 0;
  Seconds moved_at_{};
};

}  // namespace gradwire::detail
