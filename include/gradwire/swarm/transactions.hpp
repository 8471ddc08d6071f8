#pragma once

#include <algorithm>
#include <array>
#include <exception>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "gradwire/comm/changing_world.hpp"
#include "gradwire/comm/channel.hpp"
#include "gradwire/swarm/links.hpp"

namespace gradwire::detail {

/// What each member tells the others in every transaction. It travels beside the transaction's own messages.
struct MemberNote {
  MemberId member = 0;
  int min_ranks = 1;
  MemberId ready = 0;    ///< A newcomer whom it sponsors, and who can enter now.
  int on_probation = 0;  ///< It has joined a running swarm a few steps ago.
  Attendance::Entry attendance{};
};

/// One member's transactions: each is opened in a membership that is not frozen, and then committed by the
/// votes or by the next membership, or undone.
class Transactions {
 public:
  /// `meanwhile` is called again and again while this member is cut off from a quorum, and may throw.
  Transactions(ChangingWorld& world, Node& node, const WaitPolicy& wait_policy,
               std::function<void()> meanwhile)
      : world_(&world), node_(&node), wait_policy_(&wait_policy), meanwhile_(std::move(meanwhile)) {}

  /// Of the transaction that is open, or of the last.
  [[nodiscard]] const Membership& membership() const { return membership_; }
  [[nodiscard]] const std::shared_ptr<Channel>& channel(int id = 0) const {
    return channels_.at(static_cast<std::size_t>(id));
  }
  [[nodiscard]] bool is_open() const { return is_open_; }
  /// Of the last transaction that was committed.
  [[nodiscard]] std::span<const MemberNote> notes() const { return notes_; }
  [[nodiscard]] std::uint64_t count() const { return count_; }

  /// The highest that any of `membership` has asked for.
  [[nodiscard]] int min_ranks() const {
    int most = 1;
    for (const MemberNote& note : notes_) {
      if (is_in(membership_.members, note.member)) most = std::max(most, note.min_ranks);
    }
    return most;
  }

  /// `note` runs within `Node::use`.
  void open(FunctionRef<MemberNote()> note) {
    MemberNote own;
    await([&, this] {
      MembershipProtocol& protocol = node_->protocol();
      protocol.set_present(true);
      if (!protocol.may_vote()) return false;
      if (protocol.membership().number != membership_.number) membership_ = protocol.membership();
      count_ = protocol.committed();
      own = note();
      return true;
    });
    is_open_ = true;
    if (seated_in_ != membership_.number) open_channels();
    channel()->run("a transaction", [&, this] { channel()->start_meeting(Call("transaction"), own); });
  }

  /// Throws a `PeerFailure` if the transaction is undone.
  void commit(MemberId joiner) {
    Channel& members = *channel();
    members.run("a transaction", [&] { members.finish_meeting(); });
    bool voted = false, counts = false;
    node_->use([&, this] {
      voted = is_current() && node_->protocol().may_vote();
      if (voted) node_->protocol().vote(joiner);
    });
    if (voted) {
      await([&, this] {
        counts = node_->protocol().committed() > count_;
        if (counts) node_->protocol().set_present(false);
        return counts || (!is_current() && is_member());
      });
    }
    if (!counts) throw PeerFailure("the members of the swarm have changed.");
    is_open_ = false;
    ++count_;
    failures_ = 0;
    notes_.resize(membership_.members.size());
    for (int rank = 0; rank < members.size(); ++rank)
      notes_[static_cast<std::size_t>(rank)] = members.note_of<MemberNote>(rank);
  }

  /// In the handler of an error of an open transaction. It returns if another membership can put that right.
  GRADWIRE_COLD void recover() {
    constexpr int most_failures = 1000, most_mismatches = 3;
    is_open_ = false;
    try {
      throw;
    } catch (const LeftBehind&) {
      throw;
    } catch (const PeerFailure&) {
      if (++failures_ > most_failures) throw;
      disturb();
    } catch (const Timeout&) {
      if (is_cut_off_ || !drop_the_absent()) throw;
    } catch (const Mismatch&) {
      // The suspect has got the same error, and leaves.
      const MemberId suspect = youngest_on_probation();
      mismatches_ = std::exchange(suspect_, suspect) == suspect ? mismatches_ + 1 : 1;
      if (suspect == 0 || suspect == node_->id() || mismatches_ > most_mismatches) throw;
      RunningClock clock(wait_policy_->timeout);
      await([&, this] { return !is_current() || clock.now() > Seconds(2); });
      disturb();
    }
  }

 private:
  // These two run within `Node::use`.
  [[nodiscard]] bool is_current() const {
    return node_->protocol().membership().number == membership_.number;
  }
  [[nodiscard]] bool is_member() const {
    return node_->protocol().phase() == MembershipProtocol::Phase::member;
  }

  /// Returns 0 if there is none.
  [[nodiscard]] MemberId youngest_on_probation() const {
    MemberId youngest = 0;
    for (const MemberNote& note : notes_) {
      if (note.on_probation != 0 && is_in(membership_.members, note.member)) youngest = note.member;
    }
    return youngest;
  }

  void disturb() {
    node_->use([&, this] {
      if (is_current()) node_->protocol().disturb();
    });
  }

  /// Returns whether there were any. It asks twice, since a change that another member has begun may be
  /// settled before this one's impatience is heard.
  bool drop_the_absent() {
    const auto stays = [this](MemberId member) {
      return is_in(node_->protocol().membership().members, member);
    };
    bool any = false;
    for (int tries = 0; tries < 2 && !any; ++tries) {
      std::optional<std::uint32_t> asked_in;
      await([&, this] {
        MembershipProtocol& protocol = node_->protocol();
        any = !std::ranges::all_of(membership_.members, stays);
        if (any || asked_in) return any || protocol.membership().number != asked_in;
        asked_in = protocol.membership().number;
        protocol.disturb(true);
        return false;
      });
    }
    return any;
  }

  GRADWIRE_COLD void open_channels() {
    const auto link = std::make_shared<MembershipLink>(*world_, *node_, membership_);
    const std::vector<int> everyone = all_ranks(membership_.members.size());
    for (std::size_t id = 0; id < channels_.size(); ++id)
      channels_[id] = std::make_shared<Channel>(link, static_cast<int>(id), everyone,
                                                std::make_unique<Route>(), *wait_policy_);
    seated_in_ = membership_.number;
  }

  /// `done` runs within `Node::use`. A member that has voted cannot know the outcome without the others, so a
  /// wait that ends in vain is the end of this member.
  void await(FunctionRef<bool()> done) {
    RunningClock clock(wait_policy_->timeout);
    bool warned = false;
    for (int polls = 0;; ++polls) {
      bool over = false, stays = true, frozen = false;
      node_->use([&, this] {
        over = done();
        stays = is_member();
        frozen = !node_->protocol().may_vote();
      });
      if (over) return;
      if (!stays)
        throw LeftBehind("the swarm has gone on without this member. It joins again at its next step.");
      const Seconds waited = clock.now();
      if (frozen && waited > Seconds(1)) meanwhile_();
      const int rank = channel() ? channel()->rank() : -1;
      if (frozen && waited > std::min(Seconds(3), wait_policy_->timeout / 2) && !std::exchange(warned, true))
        wait_policy_->warn(
            rank, "waits for a majority of the swarm's members, or for half of them with the oldest.");
      is_cut_off_ = waited > wait_policy_->timeout;
      if (is_cut_off_) {
        throw Timeout(text(name_of_rank(rank), " of a swarm waited for ", wait_policy_->timeout.count(),
                           " s for ", frozen ? "a majority of its members" : "the votes of the others",
                           " and gave up. Its weights are those of a whole step."));
      }
      polls < 20 ? std::this_thread::yield() : node_->engine()->pause();
    }
  }

  ChangingWorld* world_;
  Node* node_;
  const WaitPolicy* wait_policy_;
  std::function<void()> meanwhile_;
  Membership membership_;
  std::uint32_t seated_in_ = 0;  ///< The membership whose channels are open.
  std::array<std::shared_ptr<Channel>, channels_per_membership> channels_;
  std::vector<MemberNote> notes_;
  std::uint64_t count_ = 0;
  int failures_ = 0;      ///< Since the last commit.
  MemberId suspect_ = 0;  ///< Of the last so many `mismatches_`.
  int mismatches_ = 0;
  bool is_open_ = false, is_cut_off_ = false;
};

}  // namespace gradwire::detail
