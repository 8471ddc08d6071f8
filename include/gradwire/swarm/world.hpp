#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <exception>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "gradwire/swarm/admission.hpp"
#include "gradwire/swarm/applicant.hpp"
#include "gradwire/swarm/carried_state.hpp"
#include "gradwire/swarm/departure.hpp"
#include "gradwire/swarm/member_view.hpp"
#include "gradwire/swarm/roll_call.hpp"

namespace gradwire::detail {

/// One process's life in a swarm.
class SwarmWorld final : public ChangingWorld {
 public:
  GRADWIRE_COLD SwarmWorld(SwarmSettings settings, const WaitPolicy& wait_policy)
      : settings_(std::move(settings)),
        wait_policy_(wait_policy),
        solo_(Channel::of_world(std::make_shared<SoloLink>(), std::make_unique<Route>(), wait_policy)),
        alone_(solo_),
        sponsor_(wait_policy) {
    start_node();
    if (settings_.join.empty()) {
      node_->use([this] {
        node_->founding = true;
        node_->found();
      });
      greets_ = true;
    } else if (!join(nullptr)) {
      return;
    }
    stage_ = Stage::member;
    admit_and_wait(nullptr);
    sponsor_.finish();
    node_->use([this] { node_->founding = false; });
  }

  SwarmWorld(const SwarmWorld&) = delete;
  SwarmWorld& operator=(const SwarmWorld&) = delete;

  GRADWIRE_COLD ~SwarmWorld() override {
    if (!node_) return;
    // A child of fork has no thread to join, so its copy of the node is never destroyed.
    node_->engine()->in_forked_child() ? void(std::construct_at(&node_)) : depart();
  }

  Channel& channel() override { return *shown_.channel; }
  [[nodiscard]] std::span<const int> members() const override { return shown_.members; }
  [[nodiscard]] std::uint32_t number() const override { return shown_.number; }
  [[nodiscard]] int self() const override { return node_->id(); }
  [[nodiscard]] bool is_newcomer() const override {
    return stage_ == Stage::applicant || stage_ == Stage::newcomer;
  }
  [[nodiscard]] bool has_joined_late() const override { return has_joined_late_; }
  [[nodiscard]] std::uint64_t run_id() const override {
    std::uint64_t id = 0;
    node_->use([&, this] { id = node_->switchboard().run(); });
    return id;
  }
  AnyBackend& alone() override { return alone_; }

  void jointly(FunctionRef<void(Channel&)> body) override {
    join_background();
    if (is_within_transaction()) return body(channel());
    while (stage_ == Stage::member) {
      try {
        return transact([&, this] {
          if (!is_background()) shown_.show_members(*transactions_, *node_);
          body(*transactions_->channel());
          return 0;
        });
      } catch (const LeftBehind&) {
        if (stage_ != Stage::behind) throw;
      }
    }
    if (stage_ == Stage::behind && (leaves_ || is_background())) require_member();
    const auto restore = [this](MemberView* real) {
      shown_ = std::move(*real);
      is_alone_ = false;
    };
    MemberView real = std::exchange(shown_, MemberView{solo_});
    const std::unique_ptr<MemberView, decltype(restore)> restorer(&real, restore);
    is_alone_ = true;
    body(*solo_);
  }

  void collective(std::string_view name, std::span<std::byte> overwritten,
                  FunctionRef<void()> body) override {
    join_background();
    if (is_within_transaction()) return body();
    if (failure_) std::rethrow_exception(failure_);
    if (stage_ == Stage::applicant || stage_ == Stage::gone) return body();
    if (stage_ == Stage::newcomer && !has_rejoined_) {
      throw InvalidArgument(text(name,
                                 " was called by a process that joins a running swarm, and the members wait "
                                 "for it in a step. Make that step first."));
    }
    const std::vector<MemberId> meant = shown_.members;
    const std::vector<std::byte> before(overwritten.begin(), overwritten.end());
    try {
      if (stage_ == Stage::member)
        transact([&, this] {
          shown_.show_members(*transactions_, *node_);
          copy_into(before, overwritten);
          if (shown_.members == meant) body();
          return 0;
        });
    } catch (const LeftBehind&) {
      copy_into(before, overwritten);
    }
    if (stage_ != Stage::member) return collective_while_behind(name, body);
    if (shown_.members == meant) return;
    throw PeerFailure(
        text(name, " was broken off on all ranks, because a member has gone. Nothing has changed, and ",
             shown_.members.size(), " are left. Call it again."));
  }

  std::shared_ptr<int> reserve_channel() override {
    std::size_t free = 0;
    while (free < reserved_.size() && !reserved_[free].expired()) ++free;
    if (free == reserved_.size() || !enrolment_.expired())
      throw InvalidArgument(
          "a Swarm has one sync or strategy at a time, since a newcomer must get all of it at once. Put all "
          "tensors in one Parameters.");
    auto id = std::make_shared<int>(static_cast<int>(free) + 1);
    reserved_[free] = id;
    return id;
  }

  GRADWIRE_COLD std::shared_ptr<void> enrol(Trainee& trainee) override {
    parameters_.emplace(trainee.parameters());
    estate_.clear();
    is_newcomer()
        ? enter(trainee)
        : jointly([&](Channel& members) { require_settings_of_oldest(members, trainee.settings()); });
    std::shared_ptr<void> enrolment = std::make_shared<int>();
    enrolment_ = enrolment;
    return enrolment;
  }

  std::shared_ptr<Channel> open_step(int channel, Trainee* trainee) override {
    join_background();
    for (;; commit()) {
      trainee != nullptr ? between_rounds(*trainee) : require_member();
      open();
      if (trainee != nullptr && std::ssize(transactions_->membership().members) < transactions_->min_ranks())
        continue;
      is_step_ = true;
      return transactions_->channel(channel);
    }
  }

  void commit() override { conclude(0); }

  GRADWIRE_COLD void recover() override {
    is_step_ = false;
    try {
      if (!transactions_->is_open()) throw;
      transactions_->recover();
    } catch (const LeftBehind&) {
      if (stage_ == Stage::member) stage_ = Stage::behind;
      throw;
    } catch (...) {
      fail();
    }
  }

  void between_rounds(Trainee& trainee) override {
    if (stage_ == Stage::newcomer) {
      noting_failure([this] { carried_.require_all_taken(); });
      shown_.show(*transactions_, *node_);
      stage_ = Stage::member;
    }
    require_member();
    admit_and_wait(&trainee);
  }

  GRADWIRE_COLD void rejoin(Trainee& trainee, bool the_loop) override {
    if ((leaves_ && !the_loop) || stage_ != Stage::behind) throw;
    wait_policy_.warn(channel().rank(),
                      "the swarm has gone on without this member, which now joins it again.");
    has_rejoined_ = true;
    start_node();
    enter(trainee);
  }

  [[nodiscard]] bool wants_records() const override { return sponsor_.wants_records(); }
  void record(Packet step) override { sponsor_.record(*node_, std::move(step)); }

  GRADWIRE_COLD void bequeath(const std::string& name, FunctionRef<Packet()> estate) override {
    if (!estate_.takes_parts()) return;
    join_background();
    if (!failure_ && transactions_->notes().size() > 1) estate_.add(name, estate());
  }

  void leave() override {
    join_background();
    resign();
    shown_ = {solo_};
  }

  void resign() override {
    stage_ = Stage::gone;
    node_->use([this] { node_->protocol().leave(); });
  }

  void set_background(std::weak_ptr<std::function<void()>> join) override {
    join_background_ = std::move(join);
  }
  void before_launch() override {
    roll_call_.before_launch();
    is_awaited_ = false;
  }
  void before_join() override { is_awaited_ = true; }
  void enter_background() override { background_ = std::this_thread::get_id(); }
  void after_landing() override {
    if (stage_ != Stage::member) return;
    shown_.show(*transactions_, *node_);
    roll_call_.show();
  }

  GRADWIRE_COLD void carry(const std::string& name, const Agreement& settings, Visit visit) override {
    const bool fills = visit && stage_ == Stage::newcomer;
    carried_.add(name, settings, std::move(visit));
    if (fills) noting_failure([&, this] { carried_.fill(parameters_.value(), name); });
  }

  void set_loop(std::function<bool()> leaves) override { leaves_ = std::move(leaves); }
  void set_progress(std::int64_t progress, bool leaves) override {
    roll_call_.set_own({self(), leaves ? 1 : 0, progress});
  }
  [[nodiscard]] const Attendance& attendance() const override { return roll_call_.shown(); }

 private:
  enum class Stage : std::uint8_t {
    applicant,  ///< The run has begun without it, and it has no strategy yet.
    newcomer,   ///< It has the run's state, and has not come to its first step yet.
    member,
    behind,  ///< The others have gone on without it.
    gone
  };

  /// A difference in a newcomer's weights shows within so many steps.
  static constexpr int steps_of_probation = 200;

  // Transactions.

  [[nodiscard]] bool is_background() const { return background_ == std::this_thread::get_id(); }

  void join_background() {
    if (const auto join = is_background() ? nullptr : join_background_.lock()) (*join)();
  }

  [[nodiscard]] bool is_within_transaction() const {
    if (is_step_)
      throw InvalidArgument(
          "in a Swarm, no other collective call can come between begin and the end of its step.");
    return is_alone_ || transactions_->is_open();
  }

  void require_member() const {
    if (failure_) std::rethrow_exception(failure_);
    if (stage_ == Stage::gone) throw InvalidArgument("a step was made by a process that has left its swarm.");
    if (stage_ == Stage::behind) throw LeftBehind("the swarm has gone on without this member.");
  }

  /// Until its next step, a member that was left behind is a world of one.
  GRADWIRE_COLD void collective_while_behind(std::string_view name, FunctionRef<void()> body) {
    if (leaves_) require_member();
    if (std::exchange(shown_, MemberView{solo_}).channel == solo_) return body();
    throw PeerFailure(text(name,
                           " was broken off, because the swarm has gone on without this member. Nothing has "
                           "changed, and it is alone until its next step. Call it again."));
  }

  void open() {
    transactions_->open([this] {
      return MemberNote{self(), settings_.min_ranks, sponsor_.ready(*node_), probation_ > 0 ? 1 : 0,
                        roll_call_.own(is_background())};
    });
  }

  void conclude(MemberId joiner) {
    transactions_->commit(joiner);
    const bool was_step = std::exchange(is_step_, false);
    if (was_step) {
      probation_ = std::max(0, probation_ - 1);
      roll_call_.take(*transactions_);
    }
    if (is_background()) return;
    shown_.show(*transactions_, *node_);
    if (was_step) roll_call_.show();
  }

  /// `body` returns whom it admits, if anyone.
  void transact(FunctionRef<MemberId()> body) {
    for (;;) {
      try {
        open();
        return conclude(body());
      } catch (...) {
        recover();
      }
    }
  }

  /// In a handler: the error is this member's own, and the others go on without it.
  GRADWIRE_COLD [[noreturn]] void fail() {
    if (!failure_) failure_ = std::current_exception();
    resign();
    if (!is_background()) shown_ = {solo_};
    throw;
  }

  void noting_failure(FunctionRef<void()> work) {
    try {
      work();
    } catch (...) {
      fail();
    }
  }

  void heed_wish_to_leave() {
    if ((is_background() && !is_awaited_) || !leaves_ || !leaves_()) return;
    resign();
    stage_ = Stage::behind;  // Until the loop has heard of it.
    throw LeftBehind("this member has left the swarm.");
  }

  // Newcomers, as members see them.

  /// All members go through the same transactions here, since each decides by what the last has shown.
  void admit_and_wait(Trainee* trainee) {
    std::optional<RunningClock> waiting;
    for (bool warned = false;;) {
      read_letters(trainee);
      const bool too_few = std::ssize(shown_.members) < shown_.min_ranks;
      if (!greets_ && shown_.ready == 0 && !too_few) return;
      if (!greets_ && shown_.ready == 0) {
        if (!waiting) waiting.emplace(wait_policy_.timeout);
        wait_for_more(waiting->now(), trainee == nullptr, warned);
      }
      join_background();
      const MemberId sponsor = shown_.sponsor, ready = std::exchange(greets_, false) ? 0 : shown_.ready;
      MemberId admitted = 0;
      transact([&, this] { return admitted = ready != 0 ? admit(sponsor, ready, trainee) : 0; });
      // The program is to see the newcomer from one transaction on, which the newcomer makes at once.
      greets_ = admitted != 0;
      if (greets_ && sponsor == self()) sponsor_.finish();
      if (greets_) waiting.reset();
    }
  }

  void read_letters(Trainee* trainee) {
    bool has_applicant = false;
    std::vector<Packet> bequests;
    node_->use([&, this] {
      has_applicant = Sponsor::has_applicant(*node_);
      if (trainee != nullptr) bequests.swap(node_->bequests);
    });
    if (!has_applicant && bequests.empty()) return;
    join_background();
    for (Packet& bequest : bequests) Estate::inherit(bequest, *trainee);
    if (has_applicant) sponsor_.take_application(*node_, trainee);
  }

  GRADWIRE_COLD void wait_for_more(Seconds waited, bool founding, bool& warned) {
    const std::string state = text("the swarm has ", shown_.members.size(), " of the ", shown_.min_ranks,
                                   " members that min_ranks asks for");
    if (waited >= std::min(Seconds(founding ? 3 : 0), wait_policy_.timeout / 2) &&
        !std::exchange(warned, true))
      channel().warn_once(text(state, ", and waits for more."));
    noting_failure([&, this] {
      if (waited > wait_policy_.timeout)
        throw Timeout(text(state, ", and has waited for ", wait_policy_.timeout.count(),
                           " s. Its weights are those of a whole step."));
    });
    heed_wish_to_leave();
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }

  /// Returns the newcomer if it has the run's state now.
  GRADWIRE_COLD MemberId admit(MemberId sponsor, MemberId newcomer, Trainee* trainee) {
    const auto extras = [&, this] {
      Packet packet;
      roll_call_.pack(packet);
      if (trainee != nullptr) carried_.pack(trainee->parameters(), packet);
      return packet;
    };
    const auto hand_over = [&, this](int rank) {
      return sponsor_.hand_over(*node_, newcomer, trainee, extras, rank);
    };
    return await_entry(*transactions_, sponsor, hand_over) ? newcomer : 0;
  }

  // This process as a newcomer.

  /// Each try to join has an id of its own.
  GRADWIRE_COLD void start_node() {
    if (node_) {
      node_->use([this] {
        for (const auto& [id, contact] : node_->contacts()) {
          for (const Address& address : node_->switchboard().addresses_in(contact.card)) {
            if (std::ranges::count(known_, address) == 0) known_.push_back(address);
          }
        }
      });
    }
    stage_ = Stage::applicant;
    shown_ = {solo_};
    sponsor_.finish();
    transactions_.reset();
    node_.reset();
    node_ = std::make_unique<Node>(settings_, wait_policy_);
    transactions_.emplace(*this, *node_, wait_policy_, [this] { heed_wish_to_leave(); });
  }

  /// Returns false if it has no `trainee`, and the run has begun.
  GRADWIRE_COLD bool join(Trainee* trainee) {
    constexpr int most_tries = 1000;
    for (int tries = 0; tries < most_tries; ++tries, start_node()) {
      Applicant applicant(*node_, settings_, wait_policy_, known_);
      if (!applicant.find_run() && trainee == nullptr) return false;
      if (trainee != nullptr) trainee->forget_run();
      const Applicant::Outcome outcome = applicant.apply(trainee);
      if (outcome == Applicant::Outcome::late) return false;
      if (outcome == Applicant::Outcome::interrupted) continue;
      probation_ = trainee != nullptr ? steps_of_probation : 0;
      try {
        transact([] { return 0; });
      } catch (const LeftBehind&) {
        continue;
      }
      roll_call_.unpack(applicant.extras);
      if (trainee == nullptr) return true;
      trainee->enter_run();
      carried_.receive(trainee->parameters(), applicant.extras);
      return true;
    }
    throw PeerFailure(text("a process has tried ", most_tries,
                           " times to join a swarm, and has lost its connection each time."));
  }

  GRADWIRE_COLD void enter(Trainee& trainee) {
    noting_failure([&, this] { join(&trainee); });
    stage_ = Stage::newcomer;
    greets_ = false;
    has_joined_late_ = true;
  }

  GRADWIRE_COLD void depart() noexcept try { estate_.depart(*node_, settings_.silence); } catch (...) {
    wait_policy_.warn(channel().rank(), cause_of(std::current_exception()));
  }

  SwarmSettings settings_;
  WaitPolicy wait_policy_;
  std::shared_ptr<Channel> solo_;
  AnyBackend alone_;
  std::unique_ptr<Node> node_;
  std::optional<Transactions> transactions_;
  Sponsor sponsor_;
  std::atomic<Stage> stage_ = Stage::applicant;
  MemberView shown_;
  std::exception_ptr failure_;
  std::vector<Address> known_;  ///< Of the members that it has met under earlier ids.
  bool is_step_ = false;        ///< The transaction that is open is one.
  bool is_alone_ = false;       ///< Within a `jointly` that runs without the others.
  bool greets_ = false;         ///< The next transaction shows a newcomer.
  int probation_ = 0;
  bool has_joined_late_ = false, has_rejoined_ = false;

  std::array<std::weak_ptr<int>, channels_per_membership - 1> reserved_;
  std::weak_ptr<void> enrolment_;
  std::optional<AnyParameters> parameters_;
  CarriedState carried_;
  Estate estate_;

  std::weak_ptr<std::function<void()>> join_background_;
  std::atomic<std::thread::id> background_{};
  std::atomic<bool> is_awaited_ = false;
  std::function<bool()> leaves_;
  RollCall roll_call_;
};

}  // namespace gradwire::detail
