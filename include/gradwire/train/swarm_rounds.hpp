#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

#include "gradwire/comm/agreement.hpp"
#include "gradwire/train/dealer.hpp"

namespace gradwire::detail {

/// Tells a `Trainer` in a swarm what each step is to train on, and how far the run has then come. The trainer
/// is in charge of the swarm for as long as this lives.
class SwarmRounds {
 public:
  /// What this member does in its next step.
  struct Turn {
    Lot lot;
    Position at;    ///< For schedules and seeds.
    int data_rank;  ///< No other member's step has this together with that position.
  };

  /// See `ChangingWorld::carry` for the last two.
  GRADWIRE_COLD SwarmRounds(ChangingWorld& swarm, Dealer& dealer, const TrainerOptions& options,
                            std::size_t samples, const Agreement& settings, ChangingWorld::Visit visit)
      : swarm_(&swarm), dealer_(&dealer), options_(&options), samples_(samples) {
    if (!swarm.is_newcomer()) dealer.start(swarm.attendance(), swarm.members());
    try {
      swarm.carry(name, settings, std::move(visit));
    } catch (...) {
      swarm.carry(name, {}, nullptr);
      throw;
    }
    swarm.set_loop([this] { return wants_to_leave(); });
  }

  SwarmRounds(const SwarmRounds&) = delete;
  SwarmRounds& operator=(const SwarmRounds&) = delete;

  ~SwarmRounds() {
    swarm_->set_progress(-1, false, false);
    swarm_->set_loop(nullptr);
    swarm_->carry(name, {}, nullptr);
  }

  /// Once it is true, it stays so.
  bool wants_to_leave() { return leaves_ = leaves_ || (options_->leave_when && options_->leave_when()); }
  /// Whether the others deal it nothing more, and have all that it has learnt.
  [[nodiscard]] bool has_said_goodbye() const { return has_said_goodbye_; }

  void forget_round() {
    ahead_ = 0;
    starts_round_ = true;
  }

  /// `steps_per_round` is 0 unless this round ends by the clock. See `Callback::is_busy` for the last.
  Turn begin_step(const RunPlan& plan, const Position& at, std::int64_t steps_per_round, bool is_busy) {
    steps_per_round_ = steps_per_round;
    const MemberId self = swarm_->self();
    swarm_->set_progress(dealer_->booked() + ahead_ + 1, wants_to_leave(), is_busy);
    const std::int64_t in_round = starts_round_ ? 0 : ahead_ + 1,
                       counted = std::min(in_round, std::max<std::int64_t>(steps_per_round_ - 1, 0));
    Turn turn{dealer_->lot_of(self, ahead_, deck(plan, at), at), at,
              dealer_->seat_of(self) + static_cast<int>(in_round - counted) * (dealer_->seats() + 1)};
    if (has_made_last_step_) turn.lot.samples = {};
    turn.at.step += counted;
    turn.at.steps_in_epoch += counted;
    if (steps_per_round > 0 && turn.lot.pass == at.pass)
      turn.at.samples_in_pass =
          std::max(at.samples_in_pass, static_cast<std::int64_t>(turn.lot.samples.begin));
    return turn;
  }

  /// Moves the position's samples on, and returns by how many steps the run advances. See `Dealer::settle`
  /// for `fragments`.
  std::int64_t end_step(const RunPlan& plan, Position& at, std::int64_t fragments) {
    swarm_->set_progress(-1, false, false);
    has_made_last_step_ = has_made_last_step_ || (leaves_ && swarm_->has_announced_leave());
    const Attendance& attendance = swarm_->attendance();
    const bool has_landed = !dealer_->has_settled(attendance), is_timed = steps_per_round_ > 0;
    const auto entry_of = [&](MemberId member) {
      return std::ranges::find(attendance.entries, member, &Attendance::Entry::member);
    };
    const auto own = entry_of(swarm_->self());
    // Newcomers enter in the first step of a round, which all members take.
    if (starts_round_) {
      dealer_->book([](MemberId /*member*/) { return 1; }, deck(plan, at), at);
      dealer_->seat_newcomers(swarm_->members());
      starts_round_ = !is_timed;
    } else {
      ++ahead_;
    }
    if (!has_landed) return is_timed ? 0 : 1;
    if (ahead_ > 0 && own != attendance.entries.end()) {
      // All have taken as many steps while the average was under way.
      const auto taken = [&, lead = ahead_ - own->progress](MemberId member) {
        return entry_of(member) != attendance.entries.end() ? entry_of(member)->progress + lead : 0;
      };
      dealer_->book(taken, deck(plan, at), at);
    }
    dealer_->settle(attendance, swarm_->members(), fragments);
    has_said_goodbye_ = dealer_->is_done_with(swarm_->self());
    forget_round();
    return std::max<std::int64_t>(steps_per_round_, 1);
  }

  /// Takes the place of `RunPlan::advance`, after `end_step`.
  void advance(const RunPlan& plan, Position& at) const {
    RunPlan::count_step(at);
    if (dealer_->has_dealt_pass(deck(plan, at), at)) RunPlan::end_pass(at);
  }

 private:
  static constexpr const char* name = "a Trainer's state";

  [[nodiscard]] Dealer::Deck deck(const RunPlan& plan, const Position& at) const {
    return {samples_, plan.shape_at(at).per_rank(), options_->drop_last};
  }

  ChangingWorld* swarm_;
  Dealer* dealer_;
  const TrainerOptions* options_;
  std::size_t samples_;
  std::int64_t steps_per_round_ = 0;
  std::int64_t ahead_ = 0;  ///< This member's steps that are not booked yet.
  bool starts_round_ = true, leaves_ = false, has_said_goodbye_ = false;
  /// Its last averages are under way. No checkpoint would hold what it learnt now, so it leaves its lots to
  /// others.
  bool has_made_last_step_ = false;
};

}  // namespace gradwire::detail
