#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "gradwire/train/assigned_pass.hpp"
#include "gradwire/train/batch_source.hpp"
#include "gradwire/train/callback.hpp"
#include "gradwire/train/epoch_stats.hpp"
#include "gradwire/train/stepper.hpp"
#include "gradwire/train/swarm_rounds.hpp"

namespace gradwire::detail {

/// What a `TrainingLoop` does as a member of a swarm, for the length of one `fit`. It keeps the plan in line
/// with the number of members.
template <class Loop>
class SwarmLoop {
 public:
  /// A newcomer gets the loop's state here. All three arguments must outlive this object.
  GRADWIRE_COLD SwarmLoop(Loop& loop, RunPlan& plan, BatchSource& train)
      : loop_(&loop),
        plan_(&plan),
        train_(&train),
        rounds_(swarm(), loop.dealer_, loop.options_, train.size().value(), loop.agreement_on(train),
                [this](StateVisitor visit) { visit_for_newcomer(visit); }) {
    follow_seats();
  }

  [[nodiscard]] bool has_said_goodbye() const { return rounds_.has_said_goodbye(); }

  /// Goes on with `train_epochs` each time that this member has been left behind and has joined again. One
  /// that gives up waiting for the others saves what it has.
  GRADWIRE_COLD void run(FunctionRef<void()> train_epochs) {
    for (;;) {
      try {
        return train_epochs();
      } catch (const LeftBehind&) {
        if (rounds_.wants_to_leave()) return swarm().leave();
        loop_->stats_ = EpochStats(loop_->options_.untimed_steps);  // The run may be in a later epoch.
        loop_->strategy().rejoin();
        loop_->settled_ = false;
        rounds_.forget_round();
        follow_seats();
      } catch (const Timeout&) {
        swarm().leave();
        for (Callback* callback : loop_->callbacks_) {
          if (callback->goes_last()) callback->on_end(*loop_);
        }
        throw;
      }
    }
  }

  /// A stop rides with the next step or average.
  PassEnd train_pass() {
    const RunPlan& plan = *plan_;
    Position& at = loop_->at_;
    StrategyInterface& strategy = loop_->strategy();
    train_->open(plan, at);
    const auto goes_on = [&, pass = at.pass] { return at.pass == pass && plan.has_step(at); };
    while (goes_on()) {
      const std::int64_t fragments = strategy.fragments();
      StepReport report = take_step();
      std::int64_t steps = rounds_.end_step(plan, at, fragments);
      if (has_said_goodbye()) swarm().leave();
      for (; steps > 0 && goes_on(); --steps) {
        rounds_.advance(plan, at);
        if (follow_seats()) loop_->time_schedules(plan);
        report.step = at.step;
        if (!has_said_goodbye()) loop_->announce(report);
      }
      if (strategy.stopping() || has_said_goodbye()) return PassEnd::stopped;
    }
    return PassEnd::reached;
  }

 private:
  [[nodiscard]] ChangingWorld& swarm() const { return *loop_->world().swarm(); }

  StepReport take_step() {
    const SwarmRounds::Turn turn =
        rounds_.begin_step(*plan_, loop_->at_, loop_->strategy().steps_per_timed_round().value_or(0),
                           loop_->callbacks_.any_is_busy());
    const auto fetch = [&, this] {
      return std::optional(train_->fetch_lot(turn.lot, plan_->shape_at(loop_->at_).batch_size));
    };
    BatchResults results;
    StepReport report =
        loop_->take_step({*plan_, turn.at, turn.data_rank, loop_->last_step_}, *train_, fetch, results)
            .value();
    loop_->note(report, results);
    return report;
  }

  /// Returns whether the plan has changed. There is no seat while all members are leaving.
  bool follow_seats() {
    const int seats = loop_->dealer_.seats();
    if (seats == 0 || seats == plan_->ranks()) return false;
    *plan_ = plan_->with(loop_->options_, seats);
    return true;
  }

  /// What a newcomer needs beside the strategy's state, whose settings may be those of a schedule.
  GRADWIRE_COLD void visit_for_newcomer(StateVisitor visit) {
    loop_->visit_own_state(visit);
    loop_->dealer_.visit_state(visit);
    visit(loose_state("last_step", std::span(&loop_->last_step_, 1)));
    visit(loose_state("epochs_in_fit", std::span(&loop_->epochs_in_fit_, 1)));
    Knobs knobs = loop_->stepper_.plain_knobs();
    visit(state_of_fields<std::byte>("knobs", knobs, Spread::same));
    if (loop_->world().is_newcomer()) loop_->strategy().set_knobs(knobs);
  }

  Loop* loop_;
  RunPlan* plan_;
  BatchSource* train_;
  SwarmRounds rounds_;  ///< Its constructor may call `visit_for_newcomer`, so it comes last.
};

}  // namespace gradwire::detail
