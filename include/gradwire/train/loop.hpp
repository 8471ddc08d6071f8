#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <numeric>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "gradwire/step/soundness.hpp"
#include "gradwire/train/assigned_pass.hpp"
#include "gradwire/train/callback_list.hpp"
#include "gradwire/train/run_checks.hpp"
#include "gradwire/train/scorer.hpp"
#include "gradwire/train/stop_check.hpp"
#include "gradwire/train/swarm_loop.hpp"

namespace gradwire::detail {

/// The part of `Trainer` that does not depend on the types of model, strategy and data.
class TrainingLoop : public Run {
 public:
  /// `callback` must outlive the trainer. Throws if a checkpoint that was already loaded had state for it.
  void add(Callback& callback) { callbacks_.add(callback); }

  [[nodiscard]] AnyBackend& world() const final { return replica_.world; }
  [[nodiscard]] const Position& position() const final { return at_; }
  [[nodiscard]] Totals totals() const final {
    Totals totals = stats_.totals();
    totals.bytes_sent += static_cast<double>(ending_bytes_);
    return totals;
  }
  [[nodiscard]] std::int64_t epochs() const final { return RunPlan(options_, 0, 1).epochs(); }
  void stop() final { stop_ = true; }
  [[nodiscard]] AnyParameters parameters() const final { return replica_.parameters; }

  void settle() final {
    // Workers with servers settle again even if they are settled, since that is also their barrier.
    if (!strategy().settled() || strategy().servers() != nullptr) strategy().settle();
    settled_ = true;
  }
  void unsettle() final {
    if (std::exchange(settled_, false)) strategy().unsettle();
  }
  [[nodiscard]] bool settled() const final { return settled_; }

  void peek(FunctionRef<void()> use) final { strategy().peek(use); }

  const StepMeans& means_of(const StepReport& report) final {
    if (!means_) means_ = means_over_ranks(world(), report, totals());
    return *means_;
  }

  void visit_records(StateVisitor visit) final {
    stats_.visit_records(visit, world().fixed_ranks());
    if (world().swarm()) dealer_.visit_state(visit);
  }

  void note_load(const std::vector<std::string>& unused) final {
    callbacks_.note_load(unused);
    ending_bytes_ = 0;
  }

  GRADWIRE_COLD void visit_state(StateVisitor visit) final {
    strategy().visit_state(visit);
    visit_own_state(visit);
  }

 protected:
  GRADWIRE_COLD TrainingLoop(std::unique_ptr<Learner> learner, TrainerOptions options)
      : learner_(std::move(learner)),
        replica_(learner_->replica()),
        options_(std::move(options)),
        stepper_(*learner_, options_),
        scorer_(*learner_, stepper_, options_),
        stats_(options_.untimed_steps) {
    validate(options_);
    if (strategy().servers() != nullptr && options_.prefetch > 0)
      throw InvalidArgument("a Trainer cannot prefetch with servers: they deal each batch when it is due.");
  }

  std::vector<EpochReport> fit_on(BatchSource& train, BatchSource* validation) try {
    settle();
    RunPlan plan = start(train);
    epochs_in_fit_ = 0;
    std::optional<Member> member;
    if (world().swarm()) member.emplace(*this, plan, train);
    std::vector<EpochReport> reports;
    auto unstarted = callbacks_.begin();  // A member of a swarm may be left behind among them.
    const auto train_epochs = [&, this] {
      for (; unstarted != callbacks_.end(); ++unstarted) (*unstarted)->on_start(*this);
      while (!plan.run_over(at_) && epochs_in_fit_ != options_.epochs_per_run.value_or(-1)) {
        // The members wait for a newcomer in a step, so its stop rides with that.
        if (!world().is_newcomer() && on_any_rank(world(), "Trainer", wants_to_stop())) break;
        if (!train_epoch(plan, train, member)) {
          if (!member || !member->has_said_goodbye()) ending_bytes_ = settle_with_all_steps().bytes_sent;
          break;
        }
        reports.push_back(end_epoch(plan, validation));
        ++epochs_in_fit_;
      }
    };
    member ? member->run(train_epochs) : train_epochs();
    member.reset();
    finished_ = plan.run_over(at_);
    stop_ = false;
    strategy().forget_stop();
    settle();
    if (finished_) require_sound_end();
    for (Callback* callback : callbacks_) callback->on_end(*this);
    return reports;
  } catch (...) {
    replica_.parameters.status().for_saves(&PendingSaves::join);
    throw;
  }

  Metrics evaluate_on(BatchSource& data) {
    Metrics metrics;
    Replica(*this).while_settled([&, this] { metrics = score(data); });
    return metrics;
  }

 private:
  using Member = SwarmLoop<TrainingLoop>;
  friend Member;

  [[nodiscard]] StrategyInterface& strategy() const { return *replica_; }

  /// All but the strategy's.
  GRADWIRE_COLD void visit_own_state(StateVisitor visit) {
    learner_->visit_model_state(
        [&](const State& state) { visit_as(text("model/", state.name), state, visit); });
    const Position before = at_;
    const auto own = [&](const State& state) { visit_as(text("trainer/", state.name), state, visit); };
    own(state_of_fields<std::int64_t>("position", at_, Spread::same));
    own(loose_state("order", std::span(&order_, 1)));
    own(loose_state("trained", std::span(&trained_, 1), Spread::own));
    if (strategy().servers() != nullptr) {
      if (at_ != before)
        assignments_in_pass_ = at_.steps_in_pass;  // For a checkpoint of a run without servers.
      own(loose_state("turns", std::span(&assignments_in_pass_, 1), Spread::own));
    }

    const Spread results = strategy().in_lock_step() ? Spread::same : Spread::own;
    stats_.visit_state(own, results);
    stepper_.clock().visit_state(own);
    scorer_.visit_state(own);
    own(stored_as(
        Storage::zero_if_absent,
        loose_state("failed_steps", std::span(&replica_.parameters.status().failed_steps, 1), results)));
    finished_ = finished_ && at_ == before;

    const auto loss_scale = [&, this](StateVisitor keyed) {
      stepper_.loss_scale().visit_state([&](State state) {
        state.spread = results;
        keyed(state);
      });
    };
    callbacks_.visit_state(loss_scale, visit);
  }

  Metrics score(BatchSource& data) {
    agree_on(data);
    replica_.require_common_weights("evaluate");
    return scorer_.score(data, trained_ != 0, at_.steps_in_pass > 0);
  }

  /// Settles on weights that include the steps of an unfinished period.
  StepResult settle_with_all_steps() {
    const StepResult result = strategy().flushes() && !strategy().in_lock_step()
                                  ? scorer_.settle_as_if_flushed()
                                  : strategy().flush();
    settle();
    return result;
  }

  /// A run must not end as if all were well when its last steps have failed.
  GRADWIRE_COLD void require_sound_end() const {
    const bool failed = stepper_.has_failed(3);
    if (!on_any_rank(world(), "Trainer", failed || first_diverged(replica_.parameters) != nullptr)) return;
    Stepper::report_divergence(on_any_rank(world(), "Trainer", failed)
                                   ? "the gradients of the run's last steps were not finite"
                                   : "the run has ended with weights that are not finite");
  }

  static void visit_as(const std::string& name, State state, StateVisitor visit) {
    state.name = name;
    visit(state);
  }

  GRADWIRE_COLD RunPlan start(const BatchSource& train) {
    if (std::exchange(finished_, false)) {
      at_ = {};
      stats_ = EpochStats(options_.untimed_steps);
      ending_bytes_ = 0;
    }
    require_dealable(world(), options_, train.size().has_value(),
                     strategy().steps_per_timed_round().has_value());
    agree_on(train);
    if (train.size() == 0) throw InvalidArgument("the training set is empty.");
    if (options_.loss_scale && !train.trains_with_context())
      throw InvalidArgument(
          "with a loss_scale, train_batch must take a BatchContext&, and apply its loss_scale.");
    replica_.require_common_weights("fit");
    check_sample_order(world(), options_, train.size(), at_, order_);
    const RemoteConnection* servers = strategy().servers();
    const RunPlan plan(options_, train.size(), servers != nullptr ? servers->worker_count() : world().size());
    if (options_.drop_last && train.size() && train.size() < plan.shape_at({}).samples())
      throw InvalidArgument("the training set does not fill one step, so drop_last would drop all of it.");
    if (!world().swarm()) plan.end_pass_if_spent(at_);
    time_schedules(plan);
    stop_check_ = {};
    return plan;
  }

  [[nodiscard]] Agreement agreement_on(const BatchSource& data) const {
    return agreement_on_run(options_, data.size(), callbacks_.savers());
  }
  void agree_on(const BatchSource& data) const { require_same_run(world(), agreement_on(data), at_.step); }

  /// Once this rank has asked for a stop, that holds until the end of the `fit`.
  [[nodiscard]] bool wants_to_stop() {
    if (!stop_ && options_.stop_when && options_.stop_when()) stop_ = true;
    return stop_;
  }

  std::optional<StepReport> take_step(const Stepper::Place& place, BatchSource& train,
                                      FunctionRef<std::optional<std::span<const std::size_t>>()> fetch,
                                      BatchResults& results) {
    unsettle();
    scorer_.resume_training();
    ending_bytes_ = 0;
    return stepper_.train(
        place, train, fetch, [&] { return wants_to_stop(); }, results);
  }

  /// Returns false if the run was stopped.
  bool train_epoch(const RunPlan& plan, BatchSource& train, std::optional<Member>& member) {
    const SourceCloser closer(&train);
    unsettle();
    if (at_.steps_in_epoch == 0) trained_ = 0;
    while (plan.has_step(at_)) {
      RemoteConnection* servers = strategy().servers();
      const PassEnd end = member               ? member->train_pass()
                          : servers != nullptr ? pass_by_assignments(*servers, plan, train)
                                               : pass_in_step(plan, train);
      if (end == PassEnd::stopped) return false;
      if (end == PassEnd::exhausted) {
        if (at_.steps_in_pass == 0)
          throw InvalidArgument("the training stream has no batch on any rank that contributes.");
        RunPlan::end_pass(at_);
      }
      // Servers begin each pass with no stop, so one that they have set for a later step takes effect now.
      if (servers != nullptr && servers->assignment().stop != never && plan.has_step(at_)) return false;
    }
    return true;
  }

  PassEnd pass_in_step(const RunPlan& plan, BatchSource& train) {
    train.open(plan, at_);
    bool had_batches = false;
    const auto fetch = [&] {
      const std::span<const std::size_t> batches = train.fetch();
      had_batches = std::reduce(batches.begin(), batches.end()) > 0;
      // Ranks that step alone do not learn from the step that all streams have ended.
      const bool asks = !train.size() && !strategy().in_lock_step();
      return asks && !on_any_rank(world(), "Trainer", !batches.empty()) ? std::nullopt
                                                                        : std::optional(batches);
    };
    for (const std::int64_t pass = at_.pass; at_.pass == pass && plan.has_step(at_);) {
      BatchResults results;
      const std::optional<StepReport> report =
          take_step({plan, at_, world().rank(), last_step_}, train, fetch, results);
      if (!report) return PassEnd::exhausted;
      // A step without samples may also be one whose batches all count for nothing.
      if (strategy().in_lock_step() && report->result.samples == 0 &&
          !on_any_rank(world(), "Trainer", had_batches)) {
        stats_.add_traffic(report->result);
        return PassEnd::exhausted;
      }
      note(*report, results);
      plan.advance(at_);
      announce(*report);
      if (strategy().stopping()) return PassEnd::stopped;
      if (!strategy().in_lock_step() && plan.has_step(at_) && hears_of_a_stop()) return PassEnd::stopped;
    }
    return PassEnd::reached;
  }

  void time_schedules(const RunPlan& plan) {
    last_step_ = plan.last_step(at_);
    stepper_.clock().start(plan, at_, last_step_);
  }

  bool hears_of_a_stop() {
    Stopwatch watch;
    const bool stops = stop_check_.any_wants_to_stop(world(), stop_);
    stats_.add_seconds(watch.lap());
    return stops;
  }

  PassEnd pass_by_assignments(RemoteConnection& servers, const RunPlan& plan, BatchSource& train) {
    if (at_.steps_in_pass == 0) assignments_in_pass_ = 0;
    Position from = at_;
    from.steps_in_pass = assignments_in_pass_;
    train.open(plan, from);
    const auto work = [&, this](const Position& at, int data_rank) {
      bool exhausted = false;
      const auto fetch = [&] {
        const auto batches = data_rank == Assignment::no_batch ? std::span<const std::size_t>()
                                                               : train.fetch_at(at, data_rank);
        exhausted = !train.size() && batches.empty();
        if (exhausted) servers.mark_exhausted();
        return std::optional(batches);
      };
      BatchResults results;
      const StepReport report = take_step({plan, at, data_rank, last_step_}, train, fetch, results).value();
      assignments_in_pass_ += exhausted ? 0 : 1;
      exhausted ? stats_.add_traffic(report.result) : note(report, results);
      return report;
    };
    const auto finish = [&, this](const StepReport& report) {
      plan.advance(at_);
      announce(report);
    };
    return AssignedPass(servers, plan, at_, {.steps = last_step_}).run(work, finish);
  }

  void note(const StepReport& report, const BatchResults& results) {
    if (report.samples > 0) trained_ = 1;

    stats_.add(report, results.scores, results.metrics);
  }

  /// Once the position is past the step.
  void announce(const StepReport& report) {
    Stopwatch watch;
    if (RemoteConnection* servers = strategy().servers();
        servers != nullptr && callbacks_.any_talks_at(report.step))
      servers->barrier(at_.step);
    means_.reset();
    if (options_.on_step) options_.on_step(report);
    for (Callback* callback : callbacks_) callback->on_step(*this, report);
    stats_.add_seconds(watch.lap());
  }

  /// An epoch that the limit on steps has cut short is reported too, but stays open for a longer run.
  GRADWIRE_COLD EpochReport end_epoch(const RunPlan& plan, BatchSource* validation) {
    const bool whole = plan.epoch_over(at_);
    ending_bytes_ = settle_with_all_steps().bytes_sent;
    std::size_t elements = 0;
    for (const Tensor& tensor : replica_.parameters.tensors())
      elements += tensor.options.frozen ? 0 : tensor.weights.size();
    const int hosts = replica_->compressing_hosts(), senders = hosts > 0 ? hosts : world().size();
    const double dense_bytes =
        static_cast<double>(2 * elements * learner_->element_bytes()) * (senders - 1) / world().size();
    EpochReport report{at_.epoch + 1, at_.step,
                       stats_.over_all_ranks(world(), dense_bytes, learner_->residual_norm()),
                       validation != nullptr ? score(*validation) : Metrics(), whole};
    if (report.whole) {
      RunPlan::end_epoch(at_);
      stats_ = stats_.of_next_epoch(options_.untimed_steps);
    }
    if (options_.on_epoch) options_.on_epoch(report);
    for (Callback* callback : callbacks_) callback->on_epoch(*this, report);
    return report;
  }

  std::unique_ptr<Learner> learner_;
  Replica replica_;
  TrainerOptions options_;
  CallbackList callbacks_;
  Stepper stepper_;
  Scorer scorer_;
  StopCheck stop_check_;
  Dealer dealer_;
  Position at_;
  std::uint64_t order_ = 0;  ///< A hash of what decides the order of the samples.
  EpochStats stats_;
  /// The bytes sent to share an unfinished period for scoring. They count only if no further step follows.
  std::uint64_t ending_bytes_ = 0;
  std::optional<StepMeans> means_;  ///< Of the latest step, once a callback has asked.
  std::int64_t last_step_ = -1;
  std::int64_t epochs_in_fit_ = 0;  ///< In a swarm, those of the founders' `fit`.
  /// The assignments that this worker has computed, which is how far it has read its stream.
  std::int64_t assignments_in_pass_ = 0;
  bool settled_ = false;
  std::uint8_t trained_ = 0;  ///< Is 1 if this rank has had a batch in the latest epoch.
  bool finished_ = false;     ///< A `fit` of this object has ended the run, so the next one starts another.
  std::atomic<bool> stop_ = false;
};

}  // namespace gradwire::detail
