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
#include "gradwire/step/local_clip.hpp"
#include "gradwire/step/means.hpp"
#include "gradwire/step/overlap.hpp"
#include "gradwire/step/replica_check.hpp"
#include "gradwire/step/table_guard.hpp"

namespace gradwire::detail {

/// The one path of a synchronous step: begin, submit each bucket, verdict. What follows the verdict, be it
/// an update or handing the mean back, is the caller's. `start` queues a step, and `finish` waits for its
/// verdict. After `begin`, the first two stages run on a thread, as `ready` lets them.
template <Real T, Device D>
class Pipeline {
 public:
  /// Checks that ranks agree, and copies rank 0's weights to all.
  GRADWIRE_COLD Pipeline(std::string_view name, AnyBackend& world, const Parameters<T, D>& parameters,
                         Compression<T, D> compression, Ownership ownership, const SyncOptions& options)
      : parameters_(parameters),
        table_(parameters.table()),
        guard_(*table_, parameters.device()),
        device_(parameters.device().for_one_sync()),
        means_(*table_, std::move(compression), ownership, options, world.channel()),
        round_(*table_, world.size()),
        judge_(device_, world.size(), options.clip_norm),
        traces_(parameters),
        channel_(open_channel(name, world.channel(), device_)),
        may_stop_sharding_(!options.shard && channel_->spans_hosts()),
        local_clip_norm_(options.local_clip_norm),
        check_every_(options.check_every) {
    channel_->run(name, [&] {
      const Compression<T, D>& codec = means_.compression();
      require_same_settings(*channel_, D::name, dtype_of<T>(), codec.traits, codec.sample_bytes, options);
      require_same_tensors(*channel_, "parameter", table_->parameters());
      require_same_tensors(*channel_, "buffer", table_->buffers());
      if constexpr (std::same_as<D, Host>) {
        device_ = Host(common_isa(*channel_, device_.isa()));
      } else {
        compare_architectures(*channel_, device_.architecture());
      }
      if (codec.traits.low_rank && std::ranges::none_of(means_.buckets(), &Bucket::compressed))
        channel_->warn_once("PowerSgd has no matrix that is large enough to compress. Give add the shapes.");
      means_.provide_feedback(device_, options);
      if (options.broadcast) broadcast_tensors(*channel_, *table_);
    });
    table_->status().checked = options.check_weights;
    if (options.check_weights && world.size() > 1) checksum_.emplace(device_, tensors());
  }

  Pipeline(const Pipeline&) = delete;
  Pipeline& operator=(const Pipeline&) = delete;
  GRADWIRE_COLD ~Pipeline() {
    if (overlap_) overlap_->stop();
    if (channel_->link().in_forked_child()) return;
    if (update_failed_) note_last_update();
    if (!open_) return;
    stop_announcing();
    release_accelerator();
    try {
      // An exchange that had already ended has told nobody, and the other ranks wait for the verdict.
      if (exchanged_) channel_->run("step", [&] { channel_->heed_cancellation(); });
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
    guard_.check(*table_, device_);
    if (!overlap_) start_thread();
    if (Accelerator* accelerator = channel_->accelerator()) accelerator->reserve();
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
      guard_.check(*table_, device_);
      sent_before_ = traffic();
      exchange(options, optimizer);
    }
    channel_->run("step", [&] {
      // Forward and backward may have moved tensors. The means lie in the gradients that were bound.
      options.skip ? table_->follow_all() : table_->follow_weights();
      guard_.check_as_bound(*table_, device_);
      if (check_every_ > 0 && calls_++ % check_every_ == 0) require_same_weights(*channel_, parameters_);
      undecided_ = exchanged_ && round_.close(*channel_, options, optimizer);
      if (!undecided_) return traces_.conclude(weighed, {false, 0, round_.samples()});
      if (checksum_) checksum_->add_next(device_, tensors(), &judge_.findings()->checksum);
      judge_.decide(*channel_, device_, round_.weights()[static_cast<std::size_t>(channel_->rank())],
                    means_.inflow_ceiling());
      traces_.buffers().conclude(judge_.verdict(), false, weighed.loss_scale != 1);
      follow(judge_.verdict());
    });
    // nvcc 13.0 drops the designators of a bare braced list that a template assigns.
    result_ = StepResult{.samples = round_.samples(), .bytes_sent = traffic().bytes - sent_before_.bytes};
  }

  /// Within `follow`: runs an update that writes the weights. If it fails, here or later on a GPU, they are
  /// partly a step ahead, and cannot be saved.
  void write_weights(FunctionRef<void()> update) {
    WeightStatus& status = table_->status();
    if (const Accelerator* accelerator = channel_->accelerator()) {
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
    channel_->run("step", [&] {
      verdict = judge_.wait(*channel_);
      if (!verdict.drifted) return;
      table_->status().torn |= !std::same_as<D, Host>;  // A GPU gathers the shards whatever the verdict.
      checksum_->report(*channel_, device_, tensors());
    });
    undecided_ = false;
    result_.grad_norm = verdict.norm;
    result_.applied = verdict.applied;
    clip_ = verdict.clip;
    table_->status().count_step(verdict.applied, verdict.norm);
    if (verdict.applied) means_.commit(device_, verdict);
    return verdict.applied;
  }

  /// Those that were applied. It waits for the verdict of one that is under way.
  [[nodiscard]] std::int64_t steps() {
    bool one_more = false;
    if (undecided_) channel_->run("step", [&] { one_more = judge_.wait(*channel_).applied; });
    return means_.steps() + (one_more ? 1 : 0);
  }

  void broadcast_weights() {
    require_closed("broadcast_weights");
    guard_.check(*table_, device_);
    channel_->run("broadcast_weights", [&] { broadcast_tensors(*channel_, *table_); });
  }

  void visit_state(StateVisitor visit) {
    require_closed("visit_state");
    means_.visit_state(visit);
  }

  struct Traffic {
    std::uint64_t bytes = 0;
    std::uint64_t messages = 0;
  };

  /// A step that has begun counts once it ends.
  [[nodiscard]] Traffic traffic() const {
    return open_ ? sent_before_ : Traffic{channel_->bytes_sent(), channel_->messages_sent()};
  }

  [[nodiscard]] const Tensor& tensor(std::size_t slot) const { return table_->parameters()[slot]; }
  [[nodiscard]] std::span<const Tensor> tensors() const { return table_->parameters(); }
  [[nodiscard]] const Means<T, D>& means() const { return means_; }
  [[nodiscard]] TensorTable& table() const { return *table_; }
  [[nodiscard]] bool used(std::size_t slot) const { return round_.used(slot); }
  [[nodiscard]] bool stopping() const { return round_.stopping(); }
  /// Of the last step that `finish` has seen.
  [[nodiscard]] const StepResult& result() const { return result_; }
  [[nodiscard]] T clip() const { return static_cast<T>(clip_); }
  [[nodiscard]] D& device() { return device_; }
  [[nodiscard]] Channel& channel() const { return *channel_; }

 private:
  GRADWIRE_COLD static std::unique_ptr<Channel> open_channel(std::string_view name, Channel& world,
                                                             const D& device) {
    auto accelerator = AcceleratorFor<D>::make(device, world.accelerator());
    std::unique_ptr<Channel> channel = world.open(name, 0, 0);
    channel->attach(std::move(accelerator));
    return channel;
  }

  /// The tensors outlive the sync, and so does the question whether its last update reached its end.
  GRADWIRE_COLD void note_last_update() noexcept {
    try {
      if (!open_)
        channel_->run("step", [&] { channel_->wait_while([&] { return channel_->accelerator()->busy(); }); });
    } catch (...) {  // NOLINT(bugprone-empty-catch): only a failure of the GPU's own work counts
    }
    table_->status().torn = !table_->status().whole();
  }

  GRADWIRE_COLD void start_thread() {
    channel_->link().require_threads("begin");
    side_stream_ = std::make_unique<typename D::SideStream>(device_, means_.buckets().size());
    overlap_ =
        std::make_unique<Overlap>(*channel_, means_.buckets(), tensors().size(),
                                  Overlap::Work{[this] { exchange(begun_with_, std::nullopt); },
                                                [this](std::size_t bucket) { side_stream_->mark(bucket); }});
  }

  /// Without an `optimizer`, it runs beside backward.
  void exchange(StepOptions options, std::optional<OptimizerPrint> optimizer) {
    channel_->run("step", [&] {
      // To clip a gradient is to take it as that much too large.
      if (local_clip_norm_ > 0 && options.samples > 0 && !options.skip)
        options.loss_scale /= local_clip<T>(device_, tensors(), options.loss_scale, local_clip_norm_);
      exchanged_ = round_.begin(*channel_, options, optimizer);
      if (!exchanged_) return;
      // Only the first step decides this, so that memory never grows in the middle of a run.
      if (std::exchange(may_stop_sharding_, false) && round_.overlapped() && means_.sharded())
        means_.stop_sharding();
      judge_.open(device_);
      for (std::size_t bucket = 0; bucket < means_.buckets().size(); ++bucket) {
        if (!optimizer) {
          overlap_->await(bucket);
          side_stream_->await(bucket);
        }
        means_.submit(*channel_, device_, round_, bucket, judge_.findings());
      }
    });
  }

  /// After `ready`, the exchange may be at work in the memory that is bound.
  void follow_unless_ready(std::size_t slot) {
    if (table_->framework() != nullptr && !overlap_->is_ready(slot)) table_->follow_gradient(slot);
  }

  void stop_announcing() const {
    if (Framework* framework = table_->framework()) framework->stop_announcing();
  }

  void release_accelerator() const {
    if (Accelerator* accelerator = channel_->accelerator()) accelerator->release();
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
  D device_;
  Means<T, D> means_;
  Round round_;
  Judge<D> judge_;
  StepTraces traces_;
  std::unique_ptr<Channel> channel_;
  bool may_stop_sharding_;
  double local_clip_norm_;
  std::int64_t check_every_, calls_ = 0;
  std::optional<RollingChecksum<D>> checksum_;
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
