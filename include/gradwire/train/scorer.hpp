#pragma once

#include <numeric>
#include <optional>

#include "gradwire/train/snapshot.hpp"
#include "gradwire/train/stepper.hpp"

namespace gradwire::detail {

struct CloseSource {
  void operator()(BatchSource* source) const { source->close(); }
};
using SourceCloser = std::unique_ptr<BatchSource, CloseSource>;

/// Prepares the model for scoring and export, and scores it. Training then goes on from its earlier state.
class Scorer {
 public:
  /// All three arguments must outlive the scorer.
  Scorer(Learner& learner, Stepper& stepper, const TrainerOptions& options)
      : learner_(&learner),
        stepper_(&stepper),
        options_(&options),
        replica_(learner.replica()),
        own_buffers_(replica_.parameters) {}

  /// Settles the strategy on the weights that it would have if its period ended now. The period stays open,
  /// so a longer run has the bits of one that never stopped here. All ranks call this together.
  GRADWIRE_COLD StepResult settle_as_if_flushed() {
    replica_->settle();
    const Snapshot before(replica_.parameters, [&](StateVisitor visit) { replica_->visit_state(visit); });
    replica_->settle();  // With servers, nobody may move the centre until the first worker has its copy.
    replica_->unsettle();
    const StepResult result = replica_->flush();
    replica_->settle();
    before.restore();
    return result;
  }

  /// The strategy must be settled. `trained` says whether this rank has had a batch in the latest epoch, and
  /// `within_pass` whether the model may hold a recurrent state that the next batch goes on from.
  Metrics score(BatchSource& data, bool trained, bool within_pass) {
    AnyBackend& world = replica_.world;
    Stopwatch whole;
    own_buffers_.set_aside();
    learner_->before_evaluation();
    share_mean_buffers(replica_, trained, true);
    std::optional<Snapshot> model_state;
    if (within_pass)
      model_state.emplace(replica_.parameters,
                          [&](StateVisitor visit) { learner_->visit_model_state(visit); });

    const TrainerOptions options{.batch_size = options_->evaluation_batch_size.value_or(options_->batch_size),
                                 .seed = options_->seed,
                                 .shuffle = false,
                                 .prefetch = options_->prefetch};
    Metrics metrics;
    world.jointly([&, this] {
      metrics = score_shares(data, options, whole, [&] {
        if (model_state) model_state->restore();
        own_buffers_.note_contents();
      });
    });
    return metrics;
  }

  /// Gives this rank its own buffers back. Call it before each step.
  void resume_training() { own_buffers_.restore(); }

  void visit_state(StateVisitor visit) { own_buffers_.visit_state(visit); }

 private:
  /// Scores this rank's share, calls `tidy_up`, and returns the metrics of all.
  Metrics score_shares(BatchSource& data, const TrainerOptions& options, Stopwatch whole,
                       FunctionRef<void()> tidy_up) {
    AnyBackend& world = replica_.world;
    data.open(RunPlan(options, data.size(), world.size()), {});
    const SourceCloser closer(&data);
    BatchResults results;
    Pace pace(options_->untimed_steps);
    Stopwatch watch;
    for (std::uint64_t number = 0;; ++number) {
      const std::span<const std::size_t> batches = data.fetch();
      if (batches.empty()) break;
      stepper_->run_batches(data, batches, derive(options_->seed, -1, number, world.rank()), false, results);
      pace.add(std::reduce(batches.begin(), batches.end()), watch.lap());
      if (RemoteConnection* servers = learner_->strategy().servers()) servers->keep_alive();
    }
    tidy_up();

    Tally tally;
    tally.add("seconds", whole.lap());
    results.scores.add_to(tally);
    auto [scores, speed, own] =
        reduce_metrics(world, std::array{tally.part(), pace.part(), results.metrics.part()});
    Metrics metrics = metrics_of_scores(std::move(scores));
    metrics.values.merge(speed);
    return with_own(std::move(metrics), std::move(own));
  }

  Learner* learner_;
  Stepper* stepper_;
  const TrainerOptions* options_;
  Replica replica_;
  OwnBuffers own_buffers_;
};

}  // namespace gradwire::detail
