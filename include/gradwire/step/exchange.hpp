#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "gradwire/compress/feedback.hpp"
#include "gradwire/core/algorithms.hpp"
#include "gradwire/core/state.hpp"
#include "gradwire/device/stream_copy.hpp"
#include "gradwire/step/feedback_lag.hpp"
#include "gradwire/step/means.hpp"
#include "gradwire/step/step_agreement.hpp"
#include "gradwire/step/vote.hpp"

namespace gradwire::detail {

/// Who holds the mean of a dense bucket after its exchange. All ranks hold that of a compressed one.
enum class Ownership : std::uint8_t {
  sharded,
  gathered,   ///< All do, in the homes of type `T`, with the bits that they would have if it were sharded.
  replicated  ///< All do, in the gradients' type, by the backend's best all-reduce.
};

/// Lays out a task's room, piece by piece.
struct RoomLayout {
  std::size_t bytes = 0;

  Range add(std::size_t length) {
    const std::size_t begin = std::exchange(bytes, bytes + round_up(length, cache_line));
    return {begin, begin + length};
  }
};

template <Real T, Device D>
struct StepContext;

/// Turns the ranks' buckets into their mean, through tasks of the channel's scheduler.
template <Real T, Device D>
class Exchange {
 public:
  virtual ~Exchange() = default;

  /// The length of a `MatrixCodec`'s factor, and else 0. It is asked before there is a plan.
  [[nodiscard]] virtual std::size_t factor_length(const Tensor& /*tensor*/, std::size_t /*round*/) const {
    return 0;
  }

  /// Comes before all that follows, and again when the ranks have changed.
  virtual void attach(StepContext<T, D>& context) { step = &context; }

  /// Encodes a bucket and sends it on its way. Its mean is complete once the scheduler has been drained.
  virtual void submit(std::size_t bucket) = 0;
  /// Work that is too rare to be pipelined, once all means are complete. It returns true, on all ranks
  /// alike, if some may have found a fault since `unreported` fell to 0.
  [[nodiscard]] virtual bool conclude() { return false; }

  /// Writes a tile of a mean that is neither plain nor sparse. Several threads may call it at once.
  virtual void expand(D& /*worker*/, std::size_t /*tile*/, std::span<float> /*values*/) const {}
  /// The same from the bytes that a block codec's mean has had on another rank.
  virtual void expand_code(D& /*worker*/, std::span<const std::byte> /*code*/,
                           std::span<float> /*values*/) const {}

 protected:
  StepContext<T, D>* step = nullptr;  // NOLINT(readability-identifier-naming)
};

/// What the pieces of one sync's step share.
template <Real T, Device D>
struct StepContext {
  GRADWIRE_COLD StepContext(const TensorTable& tensors, D own_device, CodecTraits traits, Plan layout,
                            int ranks, Ownership of_means, const SyncOptions& options)
      : table(tensors),
        device(std::move(own_device)),
        codec(std::move(traits)),
        plan(std::move(layout)),
        agreement(table, plan.buckets(), ranks),
        votes(device, ranks, plan, options.clip_norm),
        means(table, plan),
        ownership(of_means),
        seed(options.seed),
        mean_over_senders(options.mean_over_senders),
        lag_of(codec, options) {}

  const TensorTable& table;
  D device;
  CodecTraits codec;
  Plan plan;
  StepAgreement agreement;
  VoteCounter<D> votes;
  Means<T, D> means;
  Ownership ownership;
  std::uint64_t seed;
  bool mean_over_senders;
  FeedbackLag lag_of;
  std::unique_ptr<Exchange<T, D>> codec_exchange;  ///< None for `Dense`.
  std::shared_ptr<Channel> channel;                ///< Of the ranks that exchange these buckets.
  /// Of all ranks, which is the same unless those are only a host's. They then just sum densely, and an
  /// `AcrossHosts` makes the mean of their sum, with the codec.
  std::shared_ptr<Channel> world;
  HostPart host_part;                                                       ///< Says which host that is.
  std::vector<Feedback> feedback;                                           ///< By bucket.
  std::vector<float> lags = std::vector<float>(table.parameters().size());  ///< `Step::lag`, by slot.
  bool has_feedback = false;
  bool ranks_change = false;  ///< It is set up alone, and steps among the members of a swarm.
  InflowLimit inflow_limit;
  std::int64_t applied_steps = 0;
  std::size_t unreported = 0;  ///< The tasks whose findings this rank's vote still lacks.

  [[nodiscard]] const Tensor& tensor(std::size_t slot) const { return table.parameters()[slot]; }
  [[nodiscard]] const Bucket& bucket(std::size_t index) const { return plan.buckets()[index]; }
  [[nodiscard]] const Tile& tile(std::size_t number) const { return plan.tiles()[number]; }
  [[nodiscard]] int rank() const { return channel->rank(); }
  [[nodiscard]] int ranks() const { return channel->size(); }
  [[nodiscard]] double own_weight() const { return agreement.weights()[static_cast<std::size_t>(rank())]; }
  [[nodiscard]] bool per_host() const { return world != channel; }
  [[nodiscard]] bool sharded() const { return ownership == Ownership::sharded && ranks() > 1; }
  [[nodiscard]] std::uint64_t seed_of(std::size_t bucket) const {
    return derive(seed, applied_steps, rank(), bucket);
  }

  /// The ranks' messages have carried `kept` values of a compressed bucket.
  void note_lag(const Bucket& bucket, std::size_t kept) {
    const float lag = lag_of(kept, static_cast<std::size_t>(ranks()) * bucket.count);
    for (const Member& member : bucket.members) lags[member.slot] = lag;
  }

  /// Of a tensor's state. See `HostPart`.
  [[nodiscard]] HostPart part_of_host(std::size_t slot, Spread spread) const {
    return {host_part.host, host_part.hosts, tensor(slot).weights.size(),
            spread == Spread::sliced && host_part.host > 0};
  }

  /// Outside a step: adds `values` to a range of a bucket's residual, if it has one.
  void add_to_residual(const D& worker, std::size_t index, Range range, std::span<const float> values) const {
    if (const Carry& residual = feedback[index].residual; residual.enabled())
      worker.for_each(AddScaled<float>{1}, values, range.of(residual.current()));
  }

  /// A task for a compressed bucket.
  [[nodiscard]] Task codec_task(std::size_t index) const {
    return {.item = index, .in_lane = codec.built_in};
  }

  /// The part of a bucket whose mean this rank gets.
  [[nodiscard]] Range owned(const Bucket& bucket) const {
    return sharded() && !bucket.compressed ? bucket.shares[rank()] : Range{0, bucket.count};
  }

  /// A bucket travels in chunks of whole pairs of tiles, and whole if it is packed. Chunks past the last are
  /// empty.
  [[nodiscard]] Chunk chunk(const Bucket& bucket, std::size_t index,
                            const Reduction* reduction = nullptr) const {
    Collectives& collectives = channel->device();
    const std::size_t window = collectives.route().window_bytes(collectives.group(), reduction) / sizeof(T);
    const bool packed = !bucket.compressed && bucket.members.size() > 1;
    const std::size_t length = packed ? bucket.count : round_up(window, 2 * bucket.tile_length);
    return {bucket.shares, Range{0, bucket.shares.longest()}.chunk(index, length)};
  }

  /// The encoding pass up to the codec: writes what that is to see of a range of a bucket to `out`. Values
  /// are in float, whatever `T` is. A rank encodes its gradient times N times its weight, so that with equal
  /// batches the codec and the residual see the plain gradient, and decoded values enter the mean times 1 /
  /// N.
  void load(D& worker, std::size_t index, Range range, std::span<float> out, Findings* findings) const {
    const auto load_run = [&](View gradient, Range run) {
      if (inflow_limit.enabled()) accumulate_squares<T>(worker, &findings->gradient_squares, gradient);
      const std::span<float> to = run.within(range).of(out);
      feedback[index].template prepare<T>(worker, gradient.empty() ? to : gradient,
                                          static_cast<float>(own_weight() * ranks()), run, to,
                                          &findings->faults);
    };
    bucket(index).for_members(worker, range, [&, this](const Member& member, Range run) {
      const View gradient = agreement.gradient(member.slot);
      if (gradient.empty()) worker.zero(std::as_writable_bytes(run.within(range).of(out)));
      if (agreement.used(member.slot))
        load_run(gradient.empty() ? gradient : part_of(gradient, run.within(member.range)), run);
    });
  }

  /// What `load` would compute for a range, if that is simple enough for a codec's own loop.
  [[nodiscard]] WeighedValues formula_of(std::size_t index, Range range) const {
    WeighedValues values{{}, static_cast<float>(own_weight() * ranks())};
    if (inflow_limit.enabled() || codec.correction) return values;
    bucket(index).for_members(range, [&](const Member& member, Range run) {
      const View gradient = agreement.gradient(member.slot);
      if (run.size() == range.size() && !gradient.empty() && gradient.holds<float>())
        values.gradient = run.within(member.range).of(gradient.as<float>());
    });
    if (const Carry& residual = feedback[index].residual; residual.enabled())
      values.residual = range.of(residual.current());
    values.beyond_cache =
        plan.extent({0, plan.tiles().size()}).size() * sizeof(float) >= beyond_cache_bytes / 2;
    return values;
  }

  /// Adds the squares of `mean`, which is for `range`. A codec need not keep zeros, and what it makes of
  /// those of an unused tensor is not delivered.
  void count_in_norm(const D& worker, const Bucket& bucket, Range range, std::span<const float> mean,
                     double* total) const {
    Range run{range.begin, range.begin};
    const auto count_run = [&] {
      if (!run.empty()) accumulate_squares(worker, total, run.within(range).of(mean));
    };
    bucket.for_members(range, [&](const Member& member, Range next) {
      if (!agreement.used(member.slot)) count_run();
      run = {agreement.used(member.slot) ? run.begin : next.end, next.end};
    });
    count_run();
  }

  /// Adds 1 / N times each rank's `message` that is not empty to `sums`, in rank order. A GPU first unpacks
  /// all lists of one length together.
  template <class C>
  void add_messages(D& worker, const C& own_codec, ReadParts message, std::span<float> sums) const {
    const float share = 1 / static_cast<float>(ranks());
    if constexpr (!std::same_as<D, Host> && MaySelect<C>) {
      if (codec.selects && codec.exact) return add_lists(worker, own_codec, message, share, sums);
    }
    for (int rank = 0; rank < ranks(); ++rank) {
      if (!message(rank).empty()) own_codec.decode_add(worker, message(rank), share, sums);
    }
  }

  /// Takes an array as the mean of a range of a bucket. See `Means::keep_plain`.
  void keep_plain(const Bucket& bucket, Range range, View values, DType type) {
    means.keep_plain(device, bucket, range, values, type,
                     [&](std::size_t slot) { return agreement.used(slot); });
  }

  /// Takes an array that every rank has as the mean of a bucket.
  void keep_common(const Bucket& bucket, std::span<float> mean) {
    count_in_norm(device, bucket, {0, bucket.count}, mean,
                  &votes.findings(bucket.tiles.begin)->common_squares);
    keep_plain(bucket, {0, bucket.count}, mean, dtype_of<T>());
  }

  /// The same for lists, which must last until the update.
  void keep_common(const Bucket& bucket, const SparseSum& mean)
    requires std::same_as<D, Host>
  {
    plan.for_each_tile(device, bucket.tiles, [&, this](Host& worker, std::size_t number) {
      means[number] = TileMean<T>{.sparse = &mean};
      bucket.for_members(tile(number).range, [&, this](const Member& member, Range run) {
        if (agreement.used(member.slot))
          votes.findings(number)->common_squares = mean.squares(run, worker.zero_tile());
      });
    });
  }

  /// The mean of a tile of a tensor that is used: where it lies if it is `ready`, and else expanded, for
  /// which it may use `room`. Its zeros must stay zeros until `release_mean`, which comes before the worker's
  /// next tile.
  std::span<T> mean_of(D& worker, std::size_t number, std::span<T> room) {
    const TileMean<T>& mean = means[number];
    if (mean.ready()) return mean.values.template as<T>();
    const Range range = tile(number).range;
    const std::span<T> values = room.first(range.size());
    if (mean.plain) {
      widen(worker, mean.values, values, mean.scale);
      return values;
    }
    const auto narrow = worker.template scratch<float>(std::same_as<T, float> ? 0 : range.size());
    std::span<float> expanded =
        std::same_as<T, float> ? elements_in<float>(std::as_writable_bytes(values)) : narrow.span();
    if constexpr (std::same_as<D, Host>) {
      if (mean.sparse) expanded = worker.zero_tile().first(range.size());
    }
    mean.sparse ? mean.sparse->add_to(range, expanded) : codec_exchange->expand(worker, number, expanded);
    if constexpr (std::same_as<T, float>) {
      return expanded;
    } else {
      convert<T>(worker, expanded, values);
      return values;
    }
  }

  void release_mean([[maybe_unused]] D& worker, [[maybe_unused]] std::size_t number) {
    if constexpr (std::same_as<D, Host>) {
      if (const SparseSum* sum = means[number].sparse)
        sum->clear_from(tile(number).range, worker.zero_tile());
    }
  }

  /// Calls `use(worker, tile, member, run, mean)` on each part of some tiles whose tensor is used, on the
  /// device's threads. The mean of that run lasts only for the call.
  void for_each_mean(Range tiles,
                     FunctionRef<void(D&, std::size_t, const Member&, Range, std::span<T>)> use) {
    plan.for_each_tile(device, tiles, [&, this](D& worker, std::size_t number) {
      const Tile& own = tile(number);
      const auto room = worker.template scratch<T>(means[number].ready() ? 0 : own.range.size());
      const auto is_used = [this](const Member& member) { return agreement.used(member.slot); };
      if (!any_of(bucket(own.bucket).members_in(own.range), is_used)) return;
      const std::span<T> mean = mean_of(worker, number, room.span());
      bucket(own.bucket).for_members(worker, own.range, [&](const Member& member, Range run) {
        if (is_used(member)) use(worker, number, member, run, run.within(own.range).of(mean));
      });
      release_mean(worker, number);
    });
  }

  /// Writes `factor` times the mean of a whole tensor, all of which this rank must have.
  void copy_mean(const Bucket& bucket, const Member& member, T factor, std::span<T> to) {
    for_each_mean(plan.tiles_of(bucket, member),
                  [&](D& worker, std::size_t /*tile*/, const Member& each, Range run, std::span<T> mean) {
                    if (&each == &member) convert<T>(worker, mean, run.within(member.range).of(to), factor);
                  });
  }

 private:
  template <class C>
  void add_lists(D& worker, const C& own_codec, ReadParts message, float share, std::span<float> sums) const {
    const std::size_t each = own_codec.most_kept(sums.size()), stride = round_up(each, most_lanes);
    const auto lists = static_cast<std::size_t>(ranks());
    const auto kept = worker.template scratch<float>(lists * stride);
    const auto indices = worker.template scratch<std::uint32_t>(lists * stride);
    const auto list = [&](std::size_t rank) { return Range{rank * stride, rank * stride + each}; };
    const auto message_of = [&](std::size_t rank) { return message(static_cast<int>(rank)); };
    plan.side_by_side(worker, {0, lists}, [&](std::size_t rank) {
      if (!message_of(rank).empty())
        own_codec.unpack(worker, message_of(rank), sums.size(), list(rank).of(indices.span()),
                         list(rank).of(kept.span()));
    });
    for (std::size_t rank = 0; rank < lists; ++rank) {
      if (!message_of(rank).empty())
        worker.scatter_add(list(rank).of(indices.span()), list(rank).of(kept.span()), share, sums);
    }
  }
};

}  // namespace gradwire::detail
