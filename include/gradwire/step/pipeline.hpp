#pragma once

#include <algorithm>
#include <atomic>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <utility>

#include "gradwire/comm/backend.hpp"
#include "gradwire/core/copy.hpp"
#include "gradwire/core/parameters.hpp"
#include "gradwire/step/broadcast.hpp"
#include "gradwire/step/buffer_backup.hpp"
#include "gradwire/step/overlap.hpp"
#include "gradwire/step/owed_gradients.hpp"
#include "gradwire/step/reducer.hpp"
#include "gradwire/step/swarm_seat.hpp"
#include "gradwire/step/table_guard.hpp"
#include "gradwire/step/weight_checks.hpp"

namespace gradwire::detail {

/// The one path of a synchronous step: agree, encode and exchange the buckets, and vote. What follows the
/// verdict, be it an update or handing the mean back, is the caller's. `start` queues a step, and `finish`
/// waits for its verdict. After `begin`, all before the vote runs on a thread, as `ready` lets it.
/// In a swarm, a `SwarmSeat` makes the step again until it counts on all members.
template <Real T, Device D>
class Pipeline {
 public:
  /// See `Reducer`.
  template <Backend B>
  GRADWIRE_COLD Pipeline(std::string_view name, B& world, const Parameters<T, D>& parameters,
                         Compression<T, D> compression, Ownership ownership, const SyncOptions& options,
                         bool whole_matrices = false)
      : Pipeline(world, name, parameters, std::move(compression), ownership, options, whole_matrices) {
    if constexpr (MayBeSwarm<B>) {
      if (world.swarm()) seat_ = std::make_unique<SwarmSeat<T, D>>(world.swarm(), name, reducer_);
    } else if (world.swarm()) {
      throw InvalidArgument(text(name, " got a Swarm in a class that hides it. Pass it as an AnyBackend."));
    }
  }

  Pipeline(const Pipeline&) = delete;
  Pipeline& operator=(const Pipeline&) = delete;
  GRADWIRE_COLD ~Pipeline() {
    if (open_) cancel();  // Its exchange fails, and the other ranks hear of it.
    if (overlap_) overlap_->stop();
    if (channel().link().in_forked_child()) return;
    if (update_failed_) note_last_update();
    if (!open_) return;
    stop_announcing();
    release_accelerator();
    try {
      // An exchange that had already ended has told nobody, and the other ranks wait for the verdict.
      if (exchanged_) reducer_.run("step", [&] { channel().heed_cancellation(); });
    } catch (...) {  // NOLINT(bugprone-empty-catch): the error is for them
    }
  }

  /// Ends the waits of another thread's step with an error.
  void cancel() const {
    if (!seat_) return reducer_.cancel();
    seat_->home().cancel();
    if (!seat_->home().link().in_forked_child()) seat_->swarm().resign();
  }

  /// The step before must have been finished. In a swarm, members first admit newcomers to a `trainee`.
  void begin(const StepOptions& options, Trainee* trainee = nullptr) {
    require_closed("begin");
    if (local_clip_norm_ > 0)
      throw InvalidArgument(
          "begin cannot overlap with local_clip_norm, which needs the whole gradient first.");
    validate(options);
    table_->status().open_step();
    guard_.check(*table_, device());
    if (!overlap_) start_thread();
    drops_step_ = false;
    if (seat_) seat_->open(trainee);
    step_.agreement.set_has_rule(skip_rule_ != nullptr);
    if (Accelerator* accelerator = channel().accelerator()) accelerator->reserve();
    step_.agreement.survey(true);
    side_stream_->enter();
    begun_with_ = options;
    sent_before_ = traffic();
    overlap_->begin();
    open_ = true;
    if (Framework* framework = table_->framework())
      framework->announce([this](std::size_t slot) { ready({slot}); });
  }

  /// Changes the samples that `begin` was told.
  void set_samples(Count samples) {
    validate(StepOptions{.samples = samples});
    if (!open_ || samples == begun_with_.samples) return;
    if (overlap_->before_any_is_ready([&] { begun_with_.samples = samples; })) return;
    throw InvalidArgument(text("a step that began with ", std::int64_t{begun_with_.samples},
                               " samples was told of ", std::int64_t{samples},
                               " when gradients had already left. Under a Trainer with overlap, "
                               "call context.set_count before backward."));
  }

  void skip_if(SkipRule rule) {
    require_closed("skip_if");
    skip_rule_ = std::move(rule);
  }

  void ready(Slot slot) {
    const Tensor& tensor = table_->at(slot);
    if (!open_) return;
    guard_.require_same_count(*table_);
    take_gradient(slot.index);
    if (overlap_->mark_ready(slot.index)) return;
    throw InvalidArgument(text("ready was called twice for tensor ", in_quotes(tensor.name),
                               ". Call it once a step, after the last change to the gradient."));
  }

  /// Unless ranks agree at once to skip the step, it calls `follow` as part of the operation, with the place
  /// in the device's memory where the verdict will be. The step before must have been finished.
  void start(const StepOptions& options, OptimizerPrint optimizer, FunctionRef<void(const Verdict*)> follow,
             Trainee* trainee = nullptr) {
    validate(options);
    if (std::exchange(drops_step_, false)) return void(result_ = StepResult());
    StepOptions weighed = options;
    std::exception_ptr error;
    const bool had_begun = open_;
    bool has_exchanged = had_begun;
    if (open_) {
      require_as_begun(options);
      if (table_->framework() != nullptr && !options.skip) table_->framework()->require_untouched();
      for (std::size_t slot = 0; slot < tensors().size(); ++slot) take_gradient(slot);
      stop_announcing();
      open_ = false;
      error = overlap_->finish();
      release_accelerator();
      side_stream_->leave();
      weighed = StepOptions{begun_with_.samples, begun_with_.loss_scale, begun_with_.skip || options.skip,
                            begun_with_.stop || options.stop};
    } else {
      table_->status().open_step();
      guard_.check(*table_, device());
      add_owed(parameters_, options);
      sent_before_ = traffic();
    }
    is_scaled_ = weighed.loss_scale != 1;
    const auto attempt = [&, this] {
      if (error) std::rethrow_exception(std::exchange(error, nullptr));
      if (!has_exchanged) {
        step_.agreement.set_has_rule(skip_rule_ != nullptr);
        step_.agreement.survey(false);
        exchange(weighed, optimizer);
      }
      reducer_.run("step", [&, this] { decide(weighed, optimizer, follow); });
    };
    try {
      seat_ ? seat_->run(trainee, attempt, [&, this] { undecided_ = has_exchanged = false; }) : attempt();
    } catch (const LeftBehind&) {
      drops_step_ = had_begun;
      throw;
    }
    // nvcc 13.0 drops the designators of a bare braced list that a template assigns.
    result_ =
        StepResult{.samples = step_.agreement.samples(), .bytes_sent = traffic().bytes - sent_before_.bytes};
  }

  /// Within `follow`: runs an update that writes the weights. If it fails, here or later on a GPU, they are
  /// partly a step ahead, and cannot be saved.
  void write_weights(FunctionRef<void()> update) {
    commit();
    WeightStatus& status = table_->status();
    if (channel().accelerator() != nullptr) {
      if (!update_failed_)
        update_failed_ = std::make_shared<std::function<bool()>>([this] { return reducer_.has_failed(); });
      status.update_failed = update_failed_;
    }
    const bool torn_before = std::exchange(status.torn, true);
    update();
    status.torn = torn_before;
  }

  /// Returns whether a step was under way and has now turned out to be applied.
  bool finish() {
    if (!undecided_) return false;
    Verdict verdict;
    reducer_.run("step", [&] { verdict = await_verdict(); });
    undecided_ = false;
    result_.grad_norm = verdict.norm;
    result_.applied = verdict.applied;
    clip_ = verdict.clip;
    table_->status().count_step(verdict.applied, verdict.norm);
    if (!verdict.applied) return false;
    reducer_.commit(verdict);
    return true;
  }

  /// Those that were applied. It waits for the verdict of one that is under way.
  [[nodiscard]] std::int64_t steps() {
    bool one_more = false;
    if (undecided_) reducer_.run("step", [&] { one_more = step_.votes.wait(channel()).applied; });
    return step_.applied_steps + (one_more ? 1 : 0);
  }

  /// Repeats a step of the swarm from its record. `follow` is as for `start`.
  GRADWIRE_COLD void replay(FunctionRef<void()> read_mean, FunctionRef<void(const Verdict*)> follow) {
    table_->follow_all();
    reducer_.run("step", [&, this] {
      read_mean();
      follow(step_.votes.verdict());
    });
    ++step_.applied_steps;
  }

  /// In a swarm, the `founders` take the weights of whoever is the oldest when they have come.
  void broadcast_weights(bool founders = false) {
    require_closed("broadcast_weights");
    guard_.check(*table_, device());
    if (seat_) return broadcast_in_swarm(seat_->swarm(), parameters_, founders);
    channel().run("broadcast_weights", [&] {
      channel().meet(Call("broadcast_weights"));
      broadcast_tensors(channel(), *table_);
    });
  }

  void visit_state(StateVisitor visit) {
    require_closed("visit_state");
    reducer_.visit_state(visit);
  }

  /// A step that has begun counts once it ends.
  [[nodiscard]] Traffic traffic() const { return open_ ? sent_before_ : reducer_.traffic(); }

  [[nodiscard]] std::span<const Tensor> tensors() const { return table_->parameters(); }
  [[nodiscard]] StepContext<T, D>& context() { return step_; }
  [[nodiscard]] TensorTable& table() const { return *table_; }
  [[nodiscard]] bool stopping() const { return step_.agreement.stopping(); }
  /// Of the last step that `finish` has seen.
  [[nodiscard]] const StepResult& result() const { return result_; }
  [[nodiscard]] T clip() const { return static_cast<T>(clip_); }
  [[nodiscard]] D& device() { return step_.device; }
  [[nodiscard]] Channel& channel() const { return reducer_.channel(); }
  /// One that outlives all steps, for their threads.
  [[nodiscard]] Channel& lasting_channel() const { return seat_ ? seat_->home() : channel(); }
  [[nodiscard]] const Reducer<T, D>& reducer() const { return reducer_; }
  /// Only in a swarm.
  [[nodiscard]] SwarmSeat<T, D>& seat() { return static_cast<SwarmSeat<T, D>&>(*seat_); }

 private:
  /// All but the seat, compiled once for all backends.
  GRADWIRE_COLD Pipeline(AnyBackend& world, std::string_view name, const Parameters<T, D>& parameters,
                         Compression<T, D> compression, Ownership ownership, const SyncOptions& options,
                         bool whole_matrices)
      : parameters_(parameters),
        table_(parameters.table()),
        guard_(*table_, parameters.device()),
        reducer_(name, world.fixed_ranks(), parameters, std::move(compression),
                 ownership_in(world, ownership, options), options, whole_matrices),
        step_(reducer_.context()),
        traces_(parameters),
        local_clip_norm_(options.local_clip_norm),
        checks_(step_, options, world.size() == 1 && !world.swarm()) {
    may_stop_sharding_ = !options.shard && !whole_matrices && step_.channel->spans_hosts();
    table_->status().checked = options.check_weights;
  }

  /// What only one member held would die with it.
  static Ownership ownership_in(const AnyBackend& world, Ownership wish, const SyncOptions& options) {
    if (!world.swarm()) return wish;
    if (options.shard == true)
      throw InvalidArgument(
          "a Swarm cannot shard, since a member's shard would die with it. Leave shard unset.");
    return wish == Ownership::sharded ? Ownership::gathered : wish;
  }

  /// Within an operation, after the exchange.
  void decide(const StepOptions& options, OptimizerPrint optimizer,
              FunctionRef<void(const Verdict*)> follow) {
    // Forward and backward may have moved tensors. The means lie in the gradients that were bound.
    options.skip ? table_->follow_all() : table_->follow_weights();
    guard_.check_as_bound(*table_, device());
    checks_.compare_if_due(channel(), parameters_);
    undecided_ = exchanged_ && vote(options, optimizer);
    if (undecided_ && !seat_) conclude_buffers();
    if (undecided_) follow(step_.votes.verdict());
    commit();
    if (!undecided_) traces_.conclude(options, {false, 0, step_.agreement.samples()});
  }

  /// In a swarm, nothing that lasts may change before this.
  void commit() {
    if (!seat_ || !seat_->is_open()) return;
    if (undecided_) await_verdict();
    seat_->commit();
    if (undecided_) conclude_buffers();
  }

  void conclude_buffers() { traces_.buffers().conclude(step_.votes.verdict(), false, is_scaled_); }

  Verdict await_verdict() {
    const Verdict verdict = step_.votes.wait(channel());
    if (!verdict.drifted) return verdict;
    table_->status().torn |=
        !std::same_as<D, Host> && !seat_;  // A GPU gathers the shards whatever the verdict.
    checks_.report(channel());
    return verdict;
  }

  /// The tensors outlive the sync, and so does the question whether its last update reached its end.
  GRADWIRE_COLD void note_last_update() noexcept {
    try {
      if (!open_)
        reducer_.run("step", [&] { channel().wait_while([&] { return channel().accelerator()->busy(); }); });
    } catch (...) {  // NOLINT(bugprone-empty-catch): only a failure of the GPU's own work counts
    }
    table_->status().torn = !table_->status().whole();
  }

  GRADWIRE_COLD void start_thread() {
    channel().link().require_overlap();
    side_stream_ = std::make_unique<typename D::SideStream>(device(), step_.plan.buckets().size());
    overlap_ = std::make_unique<Overlap>(
        seat_ ? seat_->home() : reducer_.outer_channel(), step_.plan.buckets(), tensors().size(),
        Overlap::Work{[this] {
                        device().make_current();
                        exchange(begun_with_, std::nullopt);
                      },
                      [this](std::size_t bucket) { side_stream_->mark(bucket); }});
  }

  /// Sends all buckets on their way. Without an `optimizer`, it runs beside backward.
  void exchange(StepOptions options, std::optional<OptimizerPrint> optimizer) {
    reducer_.run("step", [&, this] {
      // To clip a gradient is to take it as that much too large.
      if (local_clip_norm_ > 0 && options.samples > 0 && !options.skip)
        options.loss_scale /= local_clip(options.loss_scale);
      StepAgreement& agreement = step_.agreement;
      exchanged_ = agreement.open(channel(), options, optimizer.value_or(OptimizerPrint{}));
      if (!exchanged_) return;
      // Only the first step decides this, so that memory never grows in the middle of a run.
      if (std::exchange(may_stop_sharding_, false) && agreement.overlapped() && step_.sharded())
        step_.ownership = Ownership::gathered;
      reducer_.exchange([&, this](std::size_t bucket) {
        if (!optimizer) {
          overlap_->await(bucket);
          side_stream_->await(bucket);
        }
        if (seat_) seat_->keep_gradients(step_.bucket(bucket));
      });
    });
  }

  /// Ends the exchange, and takes the verdict unless a rank that overlapped turns out to skip.
  bool vote(const StepOptions& options, OptimizerPrint optimizer) {
    const auto hash_weights = [this](double* total) { checks_.add_to(total); };
    if (!reducer_.vote(hash_weights,
                       [&, this] { return step_.agreement.close(channel(), options, optimizer); }))
      return false;
    if (step_.agreement.any_has_rule()) ask_whether_to_skip();
    return true;
  }

  void ask_whether_to_skip() {
    const Verdict verdict = step_.votes.wait(channel());
    if (!verdict.applied) return;
    channel().meet(Call("skip_if"), skip_rule_ && skip_rule_(verdict.norm));
    for (int rank = 0; rank < channel().size(); ++rank) {
      if (channel().template note_of<bool>(rank)) return step_.votes.veto(device());
    }
  }

  /// The factor that limits the norm of this rank's gradient, or 1 if that is not finite. It waits for the
  /// device.
  double local_clip(double loss_scale) {
    const auto total = device().template scratch<double>(1);
    device().zero(std::as_writable_bytes(total.span()));
    device().side_by_side(tensors().size(), [&, this](std::size_t slot) {
      const Tensor& tensor = tensors()[slot];
      if (!tensor.options.frozen) accumulate_squares<T>(device(), total.span().data(), tensor.gradient);
    });
    double squares = 0;
    device().download(std::as_bytes(total.span()), object_bytes(squares));
    return is_finite(squares) ? clip_factor(std::sqrt(squares) / loss_scale, local_clip_norm_) : 1;
  }

  /// After `ready` it does nothing, since the exchange may be at work in the memory that is bound.
  void take_gradient(std::size_t slot) {
    if ((table_->framework() == nullptr && table_->status().owed.empty()) || overlap_->is_ready(slot)) return;
    table_->follow_gradient(slot);
    add_owed(parameters_, slot, begun_with_);
  }

  void stop_announcing() const {
    if (Framework* framework = table_->framework()) framework->stop_announcing();
  }

  void release_accelerator() const {
    if (Accelerator* accelerator = channel().accelerator()) accelerator->release();
  }

  void require_closed(std::string_view call) const {
    if (!open_) return;
    throw InvalidArgument(text(call, " was called after begin. End that step first; to drop it, pass skip."));
  }

  /// The gradients have already been weighed by what `begin` was told.
  void require_as_begun(const StepOptions& options) const {
    const StepOptions unset;
    const bool samples = options.samples == unset.samples || options.samples == begun_with_.samples;
    const bool scale = options.loss_scale == unset.loss_scale || options.loss_scale == begun_with_.loss_scale;
    if (samples && scale) return;
    throw InvalidArgument(text("a step got another ", samples ? "loss_scale" : "samples",
                               " than its begin. Give it to begin."));
  }

  AnyParameters parameters_;
  std::shared_ptr<TensorTable> table_;
  TableGuard guard_;
  Reducer<T, D> reducer_;
  StepContext<T, D>& step_;  ///< The reducer's.
  std::unique_ptr<Seat> seat_;
  StepTraces traces_;
  bool may_stop_sharding_ = false;
  double local_clip_norm_;
  SkipRule skip_rule_;
  WeightChecks<T, D> checks_;
  std::shared_ptr<std::function<bool()>> update_failed_;
  StepOptions begun_with_;
  Traffic sent_before_;
  StepResult result_;
  double clip_ = 1;
  std::atomic<bool> open_ = false;  ///< Between `begin` and `start`.
  bool exchanged_ = false;          ///< Ranks did not agree to skip at the beginning.
  /// A member was left behind after `begin`. The others take it back in their `begin`, so that is its next
  /// call.
  bool drops_step_ = false;
  bool is_scaled_ = false;  ///< The step has a loss scale.
  bool undecided_ = false;  ///< A verdict is on its way.
  std::unique_ptr<typename D::SideStream> side_stream_;
  std::unique_ptr<Overlap> overlap_;
};

}  // namespace gradwire::detail
