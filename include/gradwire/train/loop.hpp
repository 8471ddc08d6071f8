#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <numeric>
#include <string>
#include <utility>
#include <vector>

#include "gradwire/comm/agreement.hpp"
#include "gradwire/train/callback.hpp"
#include "gradwire/train/stepper.hpp"
#include "gradwire/train/turns.hpp"

namespace gradwire::detail {

/// All of `Trainer` but the types of model, strategy and data.
class TrainingLoop : public Run {
 public:
  /// `callback` must outlive this. Add all before a checkpoint is loaded.
  void add(Callback& callback) {
    const auto last = [](const Callback* other) { return other->goes_last(); };
    callbacks_.insert(callback.goes_last() ? callbacks_.end() : std::ranges::find_if(callbacks_, last),
                      &callback);
  }

  [[nodiscard]] AnyBackend& world() const final { return replica_.world; }
  [[nodiscard]] const Position& position() const final { return at_; }
  [[nodiscard]] Totals totals() const final { return ledger_.totals(); }
  [[nodiscard]] std::int64_t epochs() const final { return Course(options_, 0, 1).epochs(); }
  void stop() final { stop_ = true; }
  [[nodiscard]] AnyParameters parameters() const final { return replica_.parameters; }

  void settle() final {
    if (replica_.settle) replica_.settle();
    settled_ = true;
  }
  void unsettle() final {
    if (std::exchange(settled_, false) && replica_.unsettle) replica_.unsettle();
  }
  [[nodiscard]] bool settled() const final { return settled_; }

  GRADWIRE_COLD void visit_state(StateVisitor visit) final {
    replica_.visit_state(visit);
    learner_->visit_model_state(
        [&](const State& state) { visit_as(text("model/", state.name), state, visit); });
    const Position before = at_;
    const auto own = [&](const State& state) { visit_as(text("trainer/", state.name), state, visit); };
    own(state_of_fields<std::int64_t>("position", at_, Spread::same));
    own(loose_state("order", std::span(&order_, 1)));
    own(loose_state("trained", std::span(&trained_, 1), Spread::own));
    if (strategy().dealer() != nullptr) own(loose_state("turns", std::span(&turns_in_pass_, 1), Spread::own));
    if (!strategy().in_lock_step()) own(loose_state("shared", std::span(&shared_, 1), Spread::own));
    const Spread results = strategy().in_lock_step() ? Spread::same : Spread::own;
    ledger_.visit_state(own, results);
    finished_ = finished_ && at_ == before;

    NamedValues seen;  // Two callbacks of one kind get two names.
    const auto attached = [&](State state) {
      const double number = ++seen[text(state.name, "/", state.tensor)];
      state.optional = true;
      visit_as(text("trainer/", state.name, number > 1 ? text(" ", number) : ""), state, visit);
    };
    stepper_.loss_scale().visit_state([&](State state) {
      state.spread = results;
      attached(state);
    });
    for (Callback* callback : callbacks_) callback->visit_state(attached);
  }

 protected:
  GRADWIRE_COLD TrainingLoop(std::unique_ptr<Learner> learner, TrainerOptions options)
      : learner_(std::move(learner)),
        replica_(strategy().replica()),
        options_(std::move(options)),
        stepper_(*learner_, options_),
        ledger_(options_.untimed_steps) {
    validate(options_);
    if (strategy().dealer() != nullptr && options_.prefetch > 0)
      throw InvalidArgument("a Trainer cannot prefetch with servers: they deal each batch when it is due.");
  }

  std::vector<EpochReport> fit_on(Feed& train, Feed* validation) {
    settle();
    const Course course = start(train);
    for (Callback* callback : callbacks_) callback->on_start(*this);
    std::vector<EpochReport> reports;
    while (!course.run_over(at_) && std::ssize(reports) != options_.epochs_per_run.value_or(-1)) {
      if (on_any_rank(world(), "Trainer", wants_to_stop()) || !train_epoch(course, train)) break;
      reports.push_back(end_epoch(course, validation));
    }
    finished_ = course.run_over(at_);
    stop_ = false;
    strategy().forget_stop();
    settle();
    for (Callback* callback : callbacks_) callback->on_end(*this);
    return reports;
  }

  Metrics evaluate_on(Feed& data) {
    Metrics metrics;
    Replica(*this).while_settled([&] { metrics = score(data); });
    return metrics;
  }

 private:
  struct Close {
    void operator()(Feed* feed) const { feed->close(); }
  };
  using Closer = std::unique_ptr<Feed, Close>;

  [[nodiscard]] Steering& strategy() const { return learner_->strategy(); }

  Metrics score(Feed& data) {
    Stopwatch whole;
    agree_on(data);
    learner_->before_evaluation();
    // A rank that has had no batch since the last time knows nothing new.
    const bool trained = std::exchange(trained_, 0) != 0;
    average_buffers(replica_, !on_any_rank(world(), "Trainer", trained) || trained);
    const TrainerOptions options{.batch_size = options_.evaluation_batch_size.value_or(options_.batch_size),
                                 .seed = options_.seed,
                                 .shuffle = false,
                                 .prefetch = options_.prefetch};
    data.open(Course(options, data.size(), world().size()), {});
    const Closer closer(&data);
    BatchMarks marks;
    Pace pace(options_.untimed_steps);
    Stopwatch watch;
    for (std::uint64_t number = 0;; ++number) {
      const std::span<const std::size_t> batches = data.fetch();
      if (batches.empty()) break;
      stepper_.run_batches(data, batches, derive(options_.seed, -1, number, world().rank()), false, marks);
      pace.add(std::reduce(batches.begin(), batches.end()), watch.lap());
      if (Dealer* dealer = strategy().dealer()) dealer->keep_alive();
    }
    Tally times;
    times.add("seconds", whole.lap());
    Metrics metrics = marks.scores.over_all_ranks(world(), std::move(times));
    metrics.values.merge(pace.over_all_ranks(world()));
    return with_own(world(), std::move(metrics), marks.metrics);
  }

  static void visit_as(const std::string& name, State state, StateVisitor visit) {
    state.name = name;
    visit(state);
  }

  GRADWIRE_COLD Course start(const Feed& train) {
    if (std::exchange(finished_, false)) {
      at_ = {};
      ledger_ = Ledger(options_.untimed_steps);
    }
    agree_on(train);
    if (train.size() == 0) throw InvalidArgument("the training set is empty.");
    if (options_.loss_scale && !train.trains_with_context())
      throw InvalidArgument(
          "with a loss_scale, train_batch must take a BatchContext&, and apply its loss_scale.");
    heed_changed_order(train);
    const Dealer* dealer = strategy().dealer();
    const Course course(options_, train.size(), dealer != nullptr ? dealer->seats() : world().size());
    last_step_ = course.last_step(at_);
    return course;
  }

  /// A position within a pass means something only if the data still comes in the same order.
  GRADWIRE_COLD void heed_changed_order(const Feed& train) {
    const TrainerOptions& o = options_;
    const std::uint64_t order =
        train.size() ? derive(o.shuffle ? o.seed : Seed(0), train.size().value_or(0), o.shuffle)
                     : derive(0, world().size(), std::int64_t{o.batch_size}, std::int64_t{o.accumulate},
                              std::int64_t{o.replicas.value_or(0)});
    if (at_.steps_in_pass > 0 && order != order_) {
      if (train.size()) {
        throw InvalidArgument(
            "this run stopped within an epoch, and the seed, shuffle or size of its data has changed. "
            "Some samples would come twice and others never.");
      }
      at_.steps_in_pass = 0;
      if (world().rank() == 0)
        world().channel().warn(
            "the ranks or the batch size have changed, so the training stream starts its pass again.");
    }
    order_ = order;
  }

  /// Ranks that differed in any of these would see some samples twice and others never.
  GRADWIRE_COLD void agree_on(const Feed& data) const {
    Agreement agreement;
    const auto add = [&](std::string_view name, std::optional<Count> value, int /*least*/) {
      agreement.add(name, value ? text(std::int64_t{*value}) : "none");
    };
    add("the size of the data set", data.size(), 0);
    for_each_count(options_, add);
    add("the step to start from", at_.step, 0);
    add("the number of callbacks that save", std::ranges::count_if(callbacks_, &Callback::goes_last), 0);
    agreement.add("the order of samples",
                  options_.shuffle ? text("seed ", std::uint64_t{options_.seed}) : "no shuffle");
    Channel& channel = world().channel();
    channel.run("Trainer", [&] { agreement.require(channel, "Give every rank the same data and options."); });
  }

  [[nodiscard]] bool wants_to_stop() const { return stop_ || (options_.stop_when && options_.stop_when()); }

  /// Returns false after a stop.
  bool train_epoch(const Course& course, Feed& train) {
    const Closer closer(&train);
    unsettle();
    while (course.has_step(at_)) {
      Dealer* dealer = strategy().dealer();
      const PassEnd end =
          dealer != nullptr ? pass_by_turns(*dealer, course, train) : pass_in_step(course, train);
      if (end == PassEnd::stopped) return false;
      if (end == PassEnd::reached) continue;
      if (at_.steps_in_pass == 0)
        throw InvalidArgument("the training stream has no batch on any rank that contributes.");
      Course::end_pass(at_);
    }
    return true;
  }

  PassEnd pass_in_step(const Course& course, Feed& train) {
    train.open(course, at_);
    const auto fetch = [&] {
      const std::span<const std::size_t> batches = train.fetch();
      // Ranks that step alone do not learn from the step that all streams have ended.
      const bool asks = !train.size() && !strategy().in_lock_step();
      return asks && !on_any_rank(world(), "Trainer", !batches.empty()) ? std::nullopt
                                                                        : std::optional(batches);
    };
    for (const std::int64_t pass = at_.pass; at_.pass == pass && course.has_step(at_);) {
      BatchMarks marks;
      const std::optional<StepReport> report = stepper_.train(
          {course, at_, world().rank(), last_step_}, train, fetch, [&] { return wants_to_stop(); }, marks);
      if (!report) return PassEnd::dry;
      if (strategy().in_lock_step() && report->result.samples == 0) {
        ledger_.add_traffic(report->result);
        return PassEnd::dry;
      }
      note(*report, marks);
      finish_step(course, *report);
      if (strategy().stopping()) return PassEnd::stopped;
    }
    return PassEnd::reached;
  }

  PassEnd pass_by_turns(Dealer& dealer, const Course& course, Feed& train) {
    if (at_.steps_in_pass == 0) turns_in_pass_ = 0;
    Position from = at_;
    from.steps_in_pass = turns_in_pass_;
    train.open(course, from);
    const auto work = [&](const Position& at, int seat) {
      bool dry = false;
      const auto fetch = [&] {
        const auto batches =
            seat == Turn::no_seat ? std::span<const std::size_t>() : train.fetch_at(at, seat);
        dry = !train.size() && batches.empty();
        if (dry) dealer.run_dry();
        return std::optional(batches);
      };
      BatchMarks marks;
      const StepReport report =
          stepper_
              .train(
                  {course, at, seat, last_step_}, train, fetch, [&] { return wants_to_stop(); }, marks)
              .value();
      turns_in_pass_ += dry ? 0 : 1;
      dry ? ledger_.add_traffic(report.result) : note(report, marks);
      return report;
    };
    const auto finish = [&](const StepReport& report) { finish_step(course, report); };
    return PassByTurns(dealer, course, at_, {.steps = last_step_}).run(work, finish);
  }

  void note(const StepReport& report, const BatchMarks& marks) {
    if (report.samples > 0) trained_ = 1;
    if (report.result.drift) shared_ = 1;
    ledger_.add(report, marks.scores, marks.metrics);
  }

  void finish_step(const Course& course, const StepReport& report) {
    Stopwatch watch;
    course.advance(at_);
    const auto talks = [&](const Callback* callback) { return callback->talks_at(report.step); };
    if (Dealer* dealer = strategy().dealer(); dealer != nullptr && std::ranges::any_of(callbacks_, talks))
      dealer->meet(at_.step);
    if (options_.on_step) options_.on_step(report);
    for (Callback* callback : callbacks_) callback->on_step(*this, report);
    ledger_.add_seconds(watch.lap());
  }

  /// An epoch that the limit on steps has cut short is reported too, but stays open for a longer run.
  GRADWIRE_COLD EpochReport end_epoch(const Course& course, Feed* validation) {
    Position after = at_;
    if (course.epoch_over(after)) Course::end_epoch(after);
    // Without the second, an epoch that is shorter than a period would be scored by the weights of the one
    // before.
    if (course.run_over(after) ||
        (!strategy().in_lock_step() && !on_any_rank(world(), "Trainer", shared_ != 0)))
      ledger_.add_traffic(strategy().flush());
    shared_ = 0;
    settle();
    std::size_t elements = 0;
    for (const Tensor& tensor : replica_.parameters.tensors())
      elements += tensor.options.frozen ? 0 : tensor.weights.size();
    const double dense_bytes =
        static_cast<double>(2 * elements * learner_->element_bytes()) * (1 - 1.0 / world().size());
    EpochReport report{at_.epoch + 1, at_.step,
                       ledger_.over_all_ranks(world(), dense_bytes, strategy().residual_norm()),
                       validation != nullptr ? score(*validation) : Metrics(), course.epoch_over(at_)};
    if (report.whole) {
      Course::end_epoch(at_);
      ledger_ = ledger_.of_next_epoch(options_.untimed_steps);
    }
    if (options_.on_epoch) options_.on_epoch(report);
    for (Callback* callback : callbacks_) callback->on_epoch(*this, report);
    return report;
  }

  std::unique_ptr<Learner> learner_;
  Replica replica_;
  TrainerOptions options_;
  std::vector<Callback*> callbacks_;
  Stepper stepper_;
  Position at_;
  std::uint64_t order_ = 0;  ///< A hash of what decides the order of the samples.
  Ledger ledger_;
  std::int64_t last_step_ = -1;
  std::int64_t turns_in_pass_ = 0;  ///< This rank's, where they are dealt. So far it has read its stream.
  bool settled_ = false;
  std::uint8_t trained_ = 0;  ///< 1 if this rank has had a batch since the last evaluation.
  std::uint8_t shared_ = 0;   ///< 1 if it has spoken to a centre in this epoch.
  bool finished_ = false;     ///< A `fit` of this object has ended the run, so the next one starts another.
  std::atomic<bool> stop_ = false;
};

}  // namespace gradwire::detail
