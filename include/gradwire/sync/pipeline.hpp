#pragma once

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "gradwire/comm/backend.hpp"
#include "gradwire/compress/dense.hpp"
#include "gradwire/core/parameters.hpp"
#include "gradwire/core/state.hpp"
#include "gradwire/sync/block_exchange.hpp"
#include "gradwire/sync/judge.hpp"
#include "gradwire/sync/setup.hpp"
#include "gradwire/sync/sparse_exchange.hpp"
#include "gradwire/sync/table_guard.hpp"

namespace gradwire::detail {

/// Who holds the mean of a dense bucket after its exchange. All ranks hold that of a compressed one.
enum class Ownership : bool { replicated, sharded };

/// A checked codec and the exchange that suits it. No other exchange is compiled.
template <Real T, Device D>
struct Compression {
  CodecTraits traits;
  std::size_t sample_bytes;
  std::unique_ptr<Exchange<T, D>> exchange;  ///< None for `Dense`.

  template <Codec<D> C>
  GRADWIRE_COLD Compression(const C& codec, int ranks)
      : traits(traits_of(codec)), sample_bytes(codec.max_bytes(1 << 20)) {
    if constexpr (std::same_as<C, BasicAnyCodec<D>>) {
      if (traits.block == 0) {
        exchange = std::make_unique<SparseExchange<T, D>>(codec, ranks);
      } else if (!traits.identity) {
        exchange = std::make_unique<BlockExchange<T, D>>(codec);
      }
    } else if constexpr (FixedSize<C>) {
      static_assert(C::fixed_block > 0, "a codec's fixed_block is a constant above 0");
      exchange = std::make_unique<BlockExchange<T, D>>(codec);
    } else if constexpr (!std::same_as<C, Dense>) {
      exchange = std::make_unique<SparseExchange<T, D>>(codec, ranks);
    }
  }
};

/// The one path of a synchronous step: begin, submit each bucket, verdict. What follows the verdict, be it
/// an update or handing the mean back, is the caller's. `start` queues a step, and `finish` waits for its
/// verdict.
template <Real T, Device D>
class Pipeline {
 public:
  /// What a bucket has in this step.
  struct Mean {
    std::span<T> values;  ///< Empty if no rank has a gradient for any of its tensors.
    Range owned;          ///< The part of `values` that holds the mean on this rank.
    Buffer<T> staging;    ///< Behind `values`, unless that is a gradient's own memory.
    Feedback feedback;
  };

  /// Checks that ranks agree, and copies rank 0's weights to all.
  GRADWIRE_COLD Pipeline(std::string_view name, AnyBackend& world, const Parameters<T, D>& parameters,
                         Compression<T, D> compression, Ownership ownership, const SyncOptions& options)
      : table_(parameters.table()),
        guard_(*table_, parameters.device()),
        device_(parameters.device()),
        options_(options),
        buckets_(plan(*table_, options, compression.exchange != nullptr)),
        queue_(buckets_, table_->parameters().size()),
        means_(buckets_.size()),
        round_(*table_, world.size()),
        dense_(ownership == Ownership::sharded),
        compressed_(std::move(compression.exchange)),
        judge_(device_, world.rank(), world.size(), options.clip_norm),
        channel_(open_channel(name, world.channel(), device_)) {
    channel_->run(name, [&] {
      require_same_settings(*channel_, D::name, dtype_of<T>(), compression.traits, compression.sample_bytes,
                            options);
      require_same_tensors(*channel_, "parameter", table_->parameters());
      require_same_tensors(*channel_, "buffer", table_->buffers());
      if constexpr (std::same_as<D, Host>) {
        device_ = Host(common_isa(*channel_, device_.isa()));
      } else {
        compare_architectures(*channel_, device_.architecture());
      }
      for (std::size_t i = 0; i < buckets_.size(); ++i) {
        const Bucket& bucket = buckets_[i];
        const bool sharded = ownership == Ownership::sharded && !bucket.compressed;
        means_[i].owned = sharded ? shares(bucket)[channel_->rank()] : Range{0, bucket.count};
        if (bucket.compressed && options.feedback.value_or(compression.traits.feedback)) {
          means_[i].feedback = Feedback(device_, bucket.count);
        }
      }
      broadcast_tensors(*channel_, *table_);
    });
  }

  /// Unless ranks agree at once to skip the step, it calls `follow` as part of the operation, with the place
  /// in the device's memory where the verdict will be. The step before must have been finished.
  void start(const StepOptions& options, OptimizerPrint optimizer, FunctionRef<void(const Verdict*)> follow) {
    validate(options);
    guard_.check(*table_, device_);
    const std::uint64_t sent_before = bytes_sent();
    channel_->run("step", [&] {
      undecided_ = round_.begin(*channel_, options, optimizer);
      if (!undecided_) return;
      judge_.open(device_);
      queue_.restart();
      queue_.mark_all_ready();
      while (queue_.has_ready()) submit(queue_.pop());
      judge_.decide(*channel_, device_);
      follow(judge_.verdict());
    });
    // nvcc 13.0 drops the designators of a bare braced list that a template assigns.
    result_ = StepResult{.samples = round_.samples(), .bytes_sent = bytes_sent() - sent_before};
  }

  /// Returns whether a step was under way and has now turned out to be applied.
  bool finish() {
    if (!undecided_) return false;
    Verdict verdict;
    channel_->run("step", [&] { verdict = judge_.wait(*channel_); });
    undecided_ = false;
    result_.grad_norm = verdict.norm;
    result_.applied = verdict.applied;
    clip_ = verdict.clip;
    if (verdict.applied) commit();
    return verdict.applied;
  }

  void broadcast_weights() {
    guard_.check(*table_, device_);
    channel_->run("broadcast_weights", [&] { broadcast_tensors(*channel_, *table_); });
  }

  void visit_state(StateVisitor visit) {
    visit({"", "step", 0, std::span(&steps_, 1), false});
    for (std::size_t i = 0; i < buckets_.size(); ++i) {
      if (!means_[i].feedback.enabled()) continue;
      for (const Member& member : buckets_[i].members) {
        visit({tensor(member.slot).name, "residual", 0, member.range.of(means_[i].feedback.current())});
      }
    }
  }

  [[nodiscard]] const Tensor& tensor(std::size_t slot) const { return table_->parameters()[slot]; }
  [[nodiscard]] std::span<const Tensor> tensors() const { return table_->parameters(); }
  [[nodiscard]] std::span<const Bucket> buckets() const { return buckets_; }
  [[nodiscard]] const Mean& mean(std::size_t bucket) const { return means_[bucket]; }
  [[nodiscard]] Partition shares(const Bucket& bucket) const {
    return shares_of<T>(bucket, channel_->size());
  }
  [[nodiscard]] bool used(std::size_t slot) const { return round_.used(slot); }
  /// Of the last step that `finish` has seen.
  [[nodiscard]] const StepResult& result() const { return result_; }
  [[nodiscard]] T clip() const { return static_cast<T>(clip_); }
  [[nodiscard]] const D& device() const { return device_; }
  [[nodiscard]] Channel& channel() const { return *channel_; }
  [[nodiscard]] std::uint64_t bytes_sent() const { return channel_->bytes_sent(); }

 private:
  static std::vector<Bucket> plan(const TensorTable& table, const SyncOptions& options, bool compress) {
    validate(options);
    return plan_buckets(table.parameters(), static_cast<std::size_t>(options.bucket_bytes) / sizeof(T),
                        compress);
  }

  GRADWIRE_COLD static std::unique_ptr<Channel> open_channel(std::string_view name, Channel& world,
                                                             const D& device) {
    auto accelerator = AcceleratorFor<D>::make(device, world.accelerator());
    std::unique_ptr<Channel> channel = world.open(name, 0, 0);
    channel->attach(std::move(accelerator));
    return channel;
  }

  void submit(std::size_t index) {
    const Bucket& bucket = buckets_[index];
    Mean& mean = means_[index];
    mean.values = {};
    if (!round_.take_attendance(*channel_, bucket)) return;
    mean.values = memory_for(bucket, mean.staging);
    const std::uint64_t seed = derive(options_.seed, steps_, channel_->rank(), index);
    Findings* findings = judge_.findings();
    Exchange<T, D>& exchange = bucket.compressed ? *compressed_ : dense_;
    exchange.average(
        {*channel_, device_, round_, bucket, mean.feedback, seed, mean.values, &findings->faults});
    accumulate_squares(device_, &findings->squares,
                       read_only(shares(bucket)[channel_->rank()].of(mean.values)));
  }

  std::span<T> memory_for(const Bucket& bucket, Buffer<T>& staging) {
    const View gradient = tensor(bucket.members.front().slot).gradient;
    if (gradient.size() == bucket.count && gradient.holds<T>()) return gradient.as<T>();
    if (staging.empty()) staging = device_.template allocate<T>(bucket.count);
    return staging.span();
  }

  void commit() {
    for (Mean& mean : means_) {
      if (!mean.values.empty()) mean.feedback.commit();
    }
    ++steps_;
  }

  std::shared_ptr<const TensorTable> table_;
  TableGuard guard_;
  D device_;
  SyncOptions options_;
  std::vector<Bucket> buckets_;
  BucketQueue queue_;
  std::vector<Mean> means_;
  Round round_;
  DenseExchange<T, D> dense_;
  std::unique_ptr<Exchange<T, D>> compressed_;
  Judge<D> judge_;
  std::unique_ptr<Channel> channel_;
  StepResult result_;
  double clip_ = 1;
  bool undecided_ = false;  ///< A verdict is on its way.
  std::int64_t steps_ = 0;  ///< Those that were applied.
};

}  // namespace gradwire::detail
