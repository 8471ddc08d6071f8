#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <memory>
#include <numeric>
#include <string>
#include <utility>
#include <vector>

#include "gradwire/comm/agreement.hpp"
#include "gradwire/train/callback.hpp"
#include "gradwire/train/learner.hpp"
#include "gradwire/train/ledger.hpp"

namespace gradwire::detail {

class Stopwatch {
 public:
  using Clock = std::chrono::steady_clock;

  [[nodiscard]] Clock::time_point last() const { return last_; }
  /// The seconds since the last lap.
  double lap() {
    const Clock::time_point before = std::exchange(last_, Clock::now());
    return Seconds(last_ - before).count();
  }

 private:
  Clock::time_point last_ = Clock::now();
};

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

  GRADWIRE_COLD void visit_state(StateVisitor visit) final {
    replica_.visit_state(visit);
    learner_->visit_model_state(
        [&](const State& state) { visit_as(text("model/", state.name), state, visit); });
    const Position before = at_;
    const auto own = [&](const State& state) { visit_as(text("trainer/", state.name), state, visit); };
    own(state_of_fields<std::int64_t>("position", at_, Spread::same));
    own(loose_state("order", std::span(&order_, 1)));
    own(loose_state("trained", std::span(&trained_, 1), Spread::own));
    ledger_.visit_state(own);
    finished_ = finished_ && at_ == before;

    NamedValues seen;  // Two callbacks of one kind get two names.
    const auto attached = [&](State state) {
      const double number = ++seen[text(state.name, "/", state.tensor)];
      state.optional = true;
      visit_as(text("trainer/", state.name, number > 1 ? text(" ", number) : ""), state, visit);
    };
    loss_scale_.visit_state(attached);
    for (Callback* callback : callbacks_) callback->visit_state(attached);
  }

 protected:
  GRADWIRE_COLD TrainingLoop(std::unique_ptr<Learner> learner, TrainerOptions options)
      : learner_(std::move(learner)),
        replica_(learner_->replica()),
        options_(std::move(options)),
        loss_scale_(options_.loss_scale.value_or(LossScaleOptions{.initial = 1, .dynamic = false})),
        ledger_(options_.untimed_steps) {
    validate(options_);
    const Knobs knobs = learner_->knobs();
    if (options_.momentum_schedule && !knobs.momentum)
      throw InvalidArgument("a Trainer got a momentum_schedule, but its optimizer has no momentum or betas.");
    if (options_.decay_schedule && !knobs.weight_decay)
      throw InvalidArgument("a Trainer got a decay_schedule, but its optimizer has no weight_decay.");
  }

  std::vector<EpochReport> fit_on(Feed& train, Feed* validation) {
    const Course course = start(train);
    for (Callback* callback : callbacks_) callback->on_start(*this);
    std::vector<EpochReport> reports;
    while (!course.run_over(at_) && std::ssize(reports) != options_.epochs_per_run.value_or(-1)) {
      if (on_any_rank(world(), "Trainer", wants_to_stop()) || !train_epoch(course, train)) break;
      reports.push_back(end_epoch(course, validation));
    }
    finished_ = course.run_over(at_);
    stop_ = false;
    for (Callback* callback : callbacks_) callback->on_end(*this);
    return reports;
  }

  Metrics evaluate_on(Feed& data) {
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
    ScoreSums scores;
    Tally tally;
    Pace pace(options_.untimed_steps);
    Stopwatch watch;
    for (std::uint64_t number = 0;; ++number) {
      const std::span<const std::size_t> batches = data.fetch();
      if (batches.empty()) break;
      run_batches(data, batches, derive(options_.seed, -1, number), false, scores, tally);
      pace.add(std::reduce(batches.begin(), batches.end()), watch.lap());
    }
    Tally times;
    times.add("seconds", whole.lap());
    Metrics metrics = scores.over_all_ranks(world(), std::move(times));
    metrics.values.merge(pace.over_all_ranks(world()));
    return with_own(world(), std::move(metrics), tally);
  }

 private:
  struct Close {
    void operator()(Feed* feed) const { feed->close(); }
  };
  using Closer = std::unique_ptr<Feed, Close>;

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
    const Course course(options_, train.size(), world().size());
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
    for (std::int64_t open_pass = -1; course.has_step(at_);) {
      if (std::exchange(open_pass, at_.pass) != at_.pass) train.open(course, at_);
      if (train_step(course, train)) {
        if (learner_->stopping()) return false;
      } else if (at_.steps_in_pass > 0) {
        Course::end_pass(at_);
      } else {
        throw InvalidArgument("the training stream has no batch on any rank that contributes.");
      }
    }
    return true;
  }

  /// Returns false if no rank had a batch left.
  bool train_step(const Course& course, Feed& train) {
    Stopwatch watch;
    StepReport report{.epoch = at_.epoch + 1,
                      .step = at_.step + 1,
                      .steps = last_step_,
                      .loss_scale = loss_scale_.value(),
                      .start = watch.last()};
    const std::span<const std::size_t> batches = train.fetch();
    StepOptions options{.samples = std::reduce(batches.begin(), batches.end()),
                        .loss_scale = report.loss_scale};
    report.seconds.loading = watch.lap();

    ScoreSums scores;
    Tally tally;
    if (options_.overlap) learner_->begin(options);
    run_batches(train, batches, derive(options_.seed, at_.step), true, scores, tally);
    if (options_.accumulate > 1) learner_->finish_accumulating();
    report.seconds.computing = watch.lap();

    options.stop = wants_to_stop();
    report.result = scheduled_step(course, options, report.lr);
    if (report.result.samples == 0) return false;
    loss_scale_.update(report.result);
    report.seconds.exchanging = watch.lap();

    report.samples = options.samples;
    if (report.samples > 0) trained_ = 1;
    report.loss = scores.loss / std::max(scores.samples, 1.0);
    course.advance(at_);
    ledger_.add(report, scores, tally);
    ledger_.add_seconds(report.seconds.all());
    if (options_.on_step) options_.on_step(report);
    for (Callback* callback : callbacks_) callback->on_step(*this, report);
    ledger_.add_seconds(watch.lap());
    return true;
  }

  void run_batches(Feed& data, std::span<const std::size_t> batches, std::uint64_t seed, bool training,
                   ScoreSums& scores, Tally& tally) {
    const auto ready = [&](Slot slot) { learner_->ready(slot); };
    for (std::size_t i = 0; i < batches.size(); ++i) {
      Tally ignored;
      const bool counts = batches[i] > 0, learns = training && counts;
      BatchContext context{learns ? loss_scale_.value() : 1, derive(seed, world().rank(), i),
                           counts ? tally : ignored, ready};
      const Outcome outcome = learns ? data.train(i, context) : data.evaluate(i, context);
      if (counts) scores.add(batches[i], outcome);
      if (learns && options_.accumulate > 1) learner_->accumulate(batches[i]);
    }
  }

  /// Between steps, the optimizer's settings are the user's to read and change.
  StepResult scheduled_step(const Course& course, const StepOptions& options, double& lr) {
    const bool in_steps = options_.schedule_unit == Unit::steps;
    const double now = in_steps ? static_cast<double>(at_.step) : course.epochs_done(at_);
    const auto factor = [&](const Schedule& schedule) {
      return schedule ? schedule(now, static_cast<double>(in_steps ? last_step_ : course.epochs())) : 1;
    };

    const Knobs plain = learner_->knobs();
    Knobs knobs = plain;
    knobs.lr = options_.rate_scaling(plain.lr * factor(options_.schedule), course.draw(at_).replicas,
                                     world().size());
    if (plain.momentum.value_or(0) > 0) {
      // At exactly 0 an optimizer may take another formula, which leaves its velocity behind.
      const double momentum = plain.momentum.value_or(0) * factor(options_.momentum_schedule);
      knobs.momentum = momentum == 0 ? double{std::numeric_limits<float>::min()} : momentum;
    }
    if (knobs.weight_decay) *knobs.weight_decay *= factor(options_.decay_schedule);

    const auto restore = [&](Learner* learner) { learner->set_knobs(plain); };
    const std::unique_ptr<Learner, decltype(restore)> restorer(learner_.get(), restore);
    learner_->set_knobs(knobs);
    lr = learner_->knobs().lr;
    return learner_->step(options);
  }

  /// An epoch that the limit on steps has cut short is reported too, but stays open for a longer run.
  GRADWIRE_COLD EpochReport end_epoch(const Course& course, Feed* validation) {
    std::size_t elements = 0;
    for (const Tensor& tensor : replica_.parameters.tensors())
      elements += tensor.options.frozen ? 0 : tensor.weights.size();
    const double dense_bytes =
        static_cast<double>(2 * elements * learner_->element_bytes()) * (1 - 1.0 / world().size());
    EpochReport report{at_.epoch + 1, at_.step,
                       ledger_.over_all_ranks(world(), dense_bytes, learner_->residual_norm()),
                       validation != nullptr ? evaluate_on(*validation) : Metrics(), course.epoch_over(at_)};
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
  LossScale loss_scale_;
  Position at_;
  std::uint64_t order_ = 0;  ///< A hash of what decides the order of the samples.
  Ledger ledger_;
  std::int64_t last_step_ = -1;
  std::uint8_t trained_ = 0;  ///< 1 if this rank has had a batch since the last evaluation.
  bool finished_ = false;     ///< A `fit` of this object has ended the run, so the next one starts another.
  std::atomic<bool> stop_ = false;
};

}  // namespace gradwire::detail
