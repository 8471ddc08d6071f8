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
#include "gradwire/core/parameters.hpp"
#include "gradwire/step/buffer_backup.hpp"
#include "gradwire/step/compression.hpp"
#include "gradwire/step/dense_exchange.hpp"
#include "gradwire/step/feedback_state.hpp"
#include "gradwire/step/overlap.hpp"
#include "gradwire/step/rolling_checksum.hpp"
#include "gradwire/step/table_guard.hpp"

namespace gradwire::detail {

/// The one path of a synchronous step: agree, encode and exchange the buckets, and vote. What follows the
/// verdict, be it an update or handing the mean back, is the caller's. `start` queues a step, and `finish`
/// waits for its verdict. After `begin`, all before the vote runs on a thread, as `ready` lets it.
template <Real T, Device D>
class Pipeline {
 public:
  /// Checks that ranks agree, and copies rank 0's weights to all. `whole_matrices` is for a
  /// `MatrixOptimizer`.
  GRADWIRE_COLD Pipeline(std::string_view name, AnyBackend& world, const Parameters<T, D>& parameters,
                         Compression<T, D> compression, Ownership ownership, const SyncOptions& options,
                         bool whole_matrices = false)
      : parameters_(parameters),
        table_(parameters.table()),
        guard_(*table_, parameters.device()),
        step_(*table_, parameters.device().for_one_sync(), compression.traits,
              compression.plan(*table_, options, world.size(), whole_matrices), world.size(), ownership,
              options),
        traces_(parameters),
        local_clip_norm_(options.local_clip_norm),
        check_every_(options.check_every) {
    step_.codec_exchange = std::move(compression.exchange);
    auto accelerator = AcceleratorFor<D>::make(device(), world.channel().accelerator());
    step_.channel = world.channel().open(name, 0, 0);
    channel().attach(std::move(accelerator));
    channel().run(name, [&, this] { set_up(options, compression.sample_bytes, whole_matrices); });
    may_stop_sharding_ = !options.shard && !whole_matrices && channel().spans_hosts();
    table_->status().checked = options.check_weights;
    if (!options.check_weights || world.size() == 1) return;
    checksum_.emplace(device(), tensors());
    if (step_.sharded()) shard_checksum_ = checksum_of_shards(device(), tensors(), step_.plan.buckets());
  }

  Pipeline(const Pipeline&) = delete;
  Pipeline& operator=(const Pipeline&) = delete;
  GRADWIRE_COLD ~Pipeline() {
    if (open_) channel().cancel();  // Its exchange fails, and the other ranks hear of it.
    if (overlap_) overlap_->stop();
    if (channel().link().in_forked_child()) return;
    if (update_failed_) note_last_update();
    if (!open_) return;
    stop_announcing();
    release_accelerator();
    try {
      // An exchange that had already ended has told nobody, and the other ranks wait for the verdict.
      if (exchanged_) channel().run("step", [&] { channel().heed_cancellation(); });
    } catch (...) {  // NOLINT(bugprone-empty-catch): the error is for them
    }
  }

  /// The step before must have been finished.
  void begin(const StepOptions& options) {
    require_closed("begin");
    if (local_clip_norm_ > 0)
      throw InvalidArgument(
          "begin cannot overlap with local_clip_norm, which needs the whole gradient first.");
    validate(options);
    guard_.check(*table_, device());
    if (!overlap_) start_thread();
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
    step_.agreement.set_has_rule(skip_rule_ != nullptr);
  }

  void ready(Slot slot) {
    const Tensor& tensor = table_->at(slot);
    if (!open_) return;
    guard_.require_same_count(*table_);
    follow_unless_ready(slot.index);
    if (overlap_->mark_ready(slot.index)) return;
    throw InvalidArgument(text("ready was called twice for tensor ", in_quotes(tensor.name),
                               ". Call it once a step, after the last change to the gradient."));
  }

  /// Unless ranks agree at once to skip the step, it calls `follow` as part of the operation, with the place
  /// in the device's memory where the verdict will be. The step before must have been finished.
  void start(const StepOptions& options, OptimizerPrint optimizer, FunctionRef<void(const Verdict*)> follow) {
    validate(options);
    const StepOptions weighed = open_ ? begun_with_ : options;
    if (open_) {
      require_as_begun(options);
      if (table_->framework() != nullptr && !options.skip) table_->framework()->require_untouched();
      for (std::size_t slot = 0; slot < tensors().size(); ++slot) follow_unless_ready(slot);
      stop_announcing();
      open_ = false;
      const std::exception_ptr error = overlap_->finish();
      release_accelerator();
      side_stream_->leave();
      if (error) std::rethrow_exception(error);
    } else {
      guard_.check(*table_, device());
      sent_before_ = traffic();
      step_.agreement.survey(false);
      exchange(options, optimizer);
    }
    channel().run("step", [&, this] {
      // Forward and backward may have moved tensors. The means lie in the gradients that were bound.
      options.skip ? table_->follow_all() : table_->follow_weights();
      guard_.check_as_bound(*table_, device());
      if (check_every_ > 0 && calls_++ % check_every_ == 0) require_same_weights(channel(), parameters_);
      undecided_ = exchanged_ && vote(options, optimizer);
      if (!undecided_) return traces_.conclude(weighed, {false, 0, step_.agreement.samples()});
      traces_.buffers().conclude(step_.votes.verdict(), false, weighed.loss_scale != 1);
      follow(step_.votes.verdict());
    });
    // nvcc 13.0 drops the designators of a bare braced list that a template assigns.
    result_ =
        StepResult{.samples = step_.agreement.samples(), .bytes_sent = traffic().bytes - sent_before_.bytes};
  }

  /// Within `follow`: runs an update that writes the weights. If it fails, here or later on a GPU, they are
  /// partly a step ahead, and cannot be saved.
  void write_weights(FunctionRef<void()> update) {
    WeightStatus& status = table_->status();
    if (const Accelerator* accelerator = channel().accelerator()) {
      if (!update_failed_)
        update_failed_ = std::make_shared<std::function<bool()>>(
            [accelerator] { return accelerator->failure() != nullptr; });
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
    channel().run("step", [&] {
      verdict = step_.votes.wait(channel());
      if (!verdict.drifted) return;
      table_->status().torn |= !std::same_as<D, Host>;  // A GPU gathers the shards whatever the verdict.
      checksum_->report(channel(), device(), tensors());
      if (checks_shards()) shard_checksum_->report(channel(), device(), tensors());
    });
    undecided_ = false;
    result_.grad_norm = verdict.norm;
    result_.applied = verdict.applied;
    clip_ = verdict.clip;
    table_->status().count_step(verdict.applied, verdict.norm);
    if (!verdict.applied) return false;
    commit_feedback(step_, verdict);
    ++step_.applied_steps;
    return true;
  }

  /// Those that were applied. It waits for the verdict of one that is under way.
  [[nodiscard]] std::int64_t steps() {
    bool one_more = false;
    if (undecided_) channel().run("step", [&] { one_more = step_.votes.wait(channel()).applied; });
    return step_.applied_steps + (one_more ? 1 : 0);
  }

  void broadcast_weights() {
    require_closed("broadcast_weights");
    guard_.check(*table_, device());
    channel().run("broadcast_weights", [&] {
      channel().meet(Call("broadcast_weights"));
      broadcast_tensors(channel(), *table_);
    });
  }

  void visit_state(StateVisitor visit) {
    require_closed("visit_state");
    visit(loose_state("step", std::span(&step_.applied_steps, 1)));
    visit_feedback(step_, visit);
  }

  struct Traffic {
    std::uint64_t bytes = 0;
    std::uint64_t messages = 0;
  };

  /// A step that has begun counts once it ends.
  [[nodiscard]] Traffic traffic() const {
    return open_ ? sent_before_ : Traffic{channel().bytes_sent(), channel().messages_sent()};
  }

  [[nodiscard]] std::span<const Tensor> tensors() const { return table_->parameters(); }
  [[nodiscard]] StepContext<T, D>& context() { return step_; }
  [[nodiscard]] TensorTable& table() const { return *table_; }
  [[nodiscard]] bool stopping() const { return step_.agreement.stopping(); }
  /// Of the last step that `finish` has seen.
  [[nodiscard]] const StepResult& result() const { return result_; }
  [[nodiscard]] T clip() const { return static_cast<T>(clip_); }
  [[nodiscard]] D& device() { return step_.device; }
  [[nodiscard]] Channel& channel() const { return *step_.channel; }

 private:
  GRADWIRE_COLD void set_up(const SyncOptions& options, std::size_t sample_bytes, bool whole_matrices) {
    Agreement settings = agreement_on_settings(D::name, dtype_of<T>(), step_.codec, sample_bytes, options);
    settings.add("the optimizer",
                 whole_matrices ? "one that takes whole matrices" : "one that takes elements");
    const Introduction others(channel(), parameters_, settings, device().architecture(), options);
    if constexpr (std::same_as<D, Host>) {
      if (!others.same_processors) device() = Host(common_isa(channel(), device().isa()));
      device().set_threads(others.threads);
    } else if (!others.same_processors) {
      compare_architectures(channel(), device().architecture());
    }
    if (step_.codec.rounds > 0 && std::ranges::none_of(step_.plan.buckets(), &Bucket::compressed))
      channel().warn_once(text(step_.codec.description,
                               " has no matrix that is large enough to compress. Give add the shapes."));
    provide_feedback(step_, options);
    dense_exchange_.attach(step_);
    if (step_.codec_exchange) step_.codec_exchange->attach(step_);
    if (options.broadcast) broadcast_tensors(channel(), *table_, others.same_weights);
  }

  /// The tensors outlive the sync, and so does the question whether its last update reached its end.
  GRADWIRE_COLD void note_last_update() noexcept {
    try {
      if (!open_)
        channel().run("step", [&] { channel().wait_while([&] { return channel().accelerator()->busy(); }); });
    } catch (...) {  // NOLINT(bugprone-empty-catch): only a failure of the GPU's own work counts
    }
    table_->status().torn = !table_->status().whole();
  }

  GRADWIRE_COLD void start_thread() {
    channel().link().require_overlap();
    side_stream_ = std::make_unique<typename D::SideStream>(device(), step_.plan.buckets().size());
    overlap_ =
        std::make_unique<Overlap>(channel(), step_.plan.buckets(), tensors().size(),
                                  Overlap::Work{[this] {
                                                  device().make_current();
                                                  exchange(begun_with_, std::nullopt);
                                                },
                                                [this](std::size_t bucket) { side_stream_->mark(bucket); }});
  }

  /// Sends all buckets on their way. Without an `optimizer`, it runs beside backward.
  void exchange(StepOptions options, std::optional<OptimizerPrint> optimizer) {
    channel().run("step", [&, this] {
      // To clip a gradient is to take it as that much too large.
      if (local_clip_norm_ > 0 && options.samples > 0 && !options.skip)
        options.loss_scale /= local_clip(options.loss_scale);
      StepAgreement& agreement = step_.agreement;
      exchanged_ = agreement.open(channel(), options, optimizer.value_or(OptimizerPrint{}));
      if (!exchanged_) return;
      // Only the first step decides this, so that memory never grows in the middle of a run.
      if (std::exchange(may_stop_sharding_, false) && agreement.overlapped() && step_.sharded())
        step_.ownership = Ownership::gathered;
      step_.votes.open(device());
      const std::size_t buckets = step_.plan.buckets().size();
      if (!agreement.overlapped()) agreement.take_attendance(channel(), {0, buckets});
      for (std::size_t index = 0; index < buckets; ++index) {
        if (!optimizer) overlap_->await(index);
        if (!optimizer) side_stream_->await(index);
        submit(index);
      }
      if (agreement.overlapped()) channel().device().scheduler().drain();
    });
  }

  void submit(std::size_t index) {
    const Bucket& bucket = step_.bucket(index);
    if (step_.agreement.overlapped()) step_.agreement.take_attendance(channel(), {index, index + 1});
    if (!step_.agreement.uses_any(bucket)) return;
    bucket.compressed ? step_.codec_exchange->submit(index) : dense_exchange_.submit(index);
    // A wire that sends only when it is waited for would hold the bucket back until backward has ended.
    Collectives& collectives = channel().device();
    if (step_.agreement.overlapped() && !collectives.group().wire().sends_early())
      collectives.scheduler().drain();
  }

  /// Ends the exchange, and takes the verdict unless a rank that overlapped turns out to skip. On the host
  /// the vote leaves as soon as it is known, so that it shares a flight with the last messages.
  bool vote(const StepOptions& options, OptimizerPrint optimizer) {
    Scheduler& scheduler = channel().device().scheduler();
    const auto cast = [&] {
      device().side_by_side(checksum_ ? (checks_shards() ? 2 : 1) : 0, [this](std::size_t which) {
        (which == 0 ? checksum_ : shard_checksum_)->add_next(device(), tensors(), step_.votes.checksum());
      });
      step_.votes.cast(channel(), device(), step_.own_weight());
    };
    scheduler.run_while([&] { return step_.unreported > 0; });
    if (VoteCounter<D>::votes_early) cast();
    if (!step_.agreement.close(channel(), options, optimizer)) return false;
    scheduler.drain();
    if (step_.codec_exchange) step_.codec_exchange->conclude();
    if (!VoteCounter<D>::votes_early) cast();
    step_.votes.decide(channel(), device(), step_.inflow_limit.ceiling());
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

  [[nodiscard]] bool checks_shards() const { return shard_checksum_ && step_.sharded(); }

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
    device().download(std::as_bytes(total.span()), std::as_writable_bytes(std::span(&squares, 1)));
    return is_finite(squares) ? clip_factor(std::sqrt(squares) / loss_scale, local_clip_norm_) : 1;
  }

  /// After `ready`, the exchange may be at work in the memory that is bound.
  void follow_unless_ready(std::size_t slot) {
    if (table_->framework() != nullptr && !overlap_->is_ready(slot)) table_->follow_gradient(slot);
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
  StepContext<T, D> step_;
  DenseExchange<T, D> dense_exchange_;
  StepTraces traces_;
  bool may_stop_sharding_ = false;
  double local_clip_norm_;
  SkipRule skip_rule_;
  std::int64_t check_every_, calls_ = 0;
  std::optional<RollingChecksum<D>> checksum_, shard_checksum_;
  std::shared_ptr<std::function<bool()>> update_failed_;
  StepOptions begun_with_;
  Traffic sent_before_;
  StepResult result_;
  double clip_ = 1;
  std::atomic<bool> open_ = false;  ///< Between `begin` and `start`.
  bool exchanged_ = false;          ///< Ranks did not agree to skip at the beginning.
  bool undecided_ = false;          ///< A verdict is on its way.
  std::unique_ptr<typename D::SideStream> side_stream_;
  std::unique_ptr<Overlap> overlap_;
};

}  // namespace gradwire::detail
