#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "gradwire/core/algorithms.hpp"
#include "gradwire/core/copy.hpp"
#include "gradwire/step/exchange.hpp"
#include "gradwire/step/owner_sum.hpp"

namespace gradwire::detail {

/// Adds one value of a message to the sum of its index, and counts its sender. A zero was not sent.
struct AddSent {
  const std::uint32_t* indices;
  const float* values;
  float factor;
  float *sums, *senders;
  std::size_t length;

  GRADWIRE_INLINE void operator()(std::size_t i) const {
    if (values[i] == 0 || indices[i] >= length) return;
    sums[indices[i]] += factor * values[i];
    senders[indices[i]] += 1;
  }
};

/// Turns a mean over all ranks into one over the senders.
struct OverSenders {
  float ranks;

  template <Value V>
  GRADWIRE_INLINE void operator()(const V& senders, V& mean) const {
    mean *= ranks / max(senders, 1.0f);
  }
};

/// For codecs whose messages vary in size or cannot be cut: every rank gets every message, and adds them in
/// rank order. With a message of m bytes, a rank sends m (N - 1). Where an `OwnerSum` of what the messages
/// say would send less, that runs instead, and gives the same mean up to rounding. On the host, a mean with
/// few values stays sparse until the update.
template <class C, Real T, Device D>
class SparseExchange final : public Exchange<T, D> {
 public:
  explicit SparseExchange(C codec) : codec_(std::move(codec)) {}

  GRADWIRE_COLD void attach(StepContext<T, D>& context) override {
    step = &context;
    states_.clear();
    for (const Bucket& bucket : step->plan.buckets()) {
      const bool lists = on_host && bucket.compressed && step->codec.selects && !step->mean_over_senders;
      const std::size_t capacity =
          lists ? std::min(ranks() * most_kept(codec(), bucket.count), bucket.count / 8) : 0;
      states_.push_back({std::vector<Size>(ranks()), {capacity, ranks()}, {bucket.count, step->ranks()}});
    }
  }

  void submit(std::size_t index) override {
    State& state = states_[index];
    const std::size_t count = step->bucket(index).count, bound = codec().max_bytes(count);
    const std::size_t last_bytes = std::ranges::max(state.sizes, {}, &Size::bytes).bytes;
    fill_with(state.sizes, Size{bound, most_kept(codec(), count)});
    // A codec whose messages can grow long may change routes, and that step should not allocate.
    state.may_sum =
        !step->mean_over_senders && (!gathering_sends_less(state, count) ||
                                     (!step->codec.exact && bound * (ranks() - 1) > count * sizeof(float)));
    const std::size_t longest_gathered = 2 * sizeof(float) * count / ranks() + header_bytes;
    if (reduces_natively()) state.may_sum = state.may_sum && bound > longest_gathered;
    const bool gathers_alike = step->codec.exact && !state.may_sum;
    state.stride = round_up(
        gathers_alike || step->mean_over_senders ? bound : std::min(bound, longest_gathered), cache_line);
    const std::size_t to_sum = reduces_natively() ? count * sizeof(float) : state.owner_sum.room_bytes();
    RoomLayout layout;
    const bool only_sums = state.may_sum && reduces_natively();
    state.inbox = layout.add(std::max(only_sums ? 0 : state.stride * ranks(), state.may_sum ? to_sum : 0));
    state.outbox = gathers_alike ? state.place_of(step->rank()).window({0, bound}) : layout.add(bound);
    // On the host, pages that no message reaches cost nothing, so messages of varying size count as they last
    // were.
    const bool guesses = on_host && !step->codec.exact && last_bytes > 0;
    const std::size_t in_flight = guesses ? std::min(layout.bytes, 2 * ranks() * last_bytes) : layout.bytes;
    step->channel->device().scheduler().submit(*this, step->codec_task(index), layout.bytes,
                                               only_sums ? to_sum : in_flight);
  }

  bool operator()(Task& task) {
    if (task.stage == announces && !announce(task)) return false;
    if (task.stage == gathers) return gather(task);
    return reduces_natively() ? reduce_whole(task) : sum_by_owner(task);
  }

 private:
  using Exchange<T, D>::step;

  static constexpr bool on_host = std::same_as<D, Host>;
  static constexpr int announces = 0, gathers = 1, sums = 2;

  /// To save so few bytes per peer is not worth more rounds.
  static constexpr std::size_t header_bytes = 64;

  /// Of one rank's message. Ranks tell each other unless the codec is exact.
  struct Size {
    std::uint64_t bytes, kept;
  };

  /// Of one bucket.
  struct State {
    std::vector<Size> sizes;
    SparseSum mean;
    OwnerSum<D> owner_sum;
    SelectionHint hint{};
    bool may_sum = false;     ///< Its room has space for an `OwnerSum`.
    Range outbox{}, inbox{};  ///< In the room of its task.
    std::size_t stride = 0;   ///< From one rank's place in the inbox to the next.

    Size& size_of(int rank) { return sizes[static_cast<std::size_t>(rank)]; }

    [[nodiscard]] Range place_of(int rank) const {
      return inbox.chunk(static_cast<std::size_t>(rank), stride);
    }

    /// By all ranks.
    [[nodiscard]] std::size_t kept() const {
      std::size_t all = 0;
      for (const Size& size : sizes) all += size.kept;
      return all;
    }
  };

  [[nodiscard]] decltype(auto) codec() const { return codec_at(codec_, step->applied_steps); }
  [[nodiscard]] std::size_t ranks() const { return static_cast<std::size_t>(step->ranks()); }
  [[nodiscard]] float share() const { return 1 / static_cast<float>(ranks()); }

  /// The host would have to wait for the lengths of an `OwnerSum`'s messages, so NCCL sums whole arrays.
  [[nodiscard]] bool reduces_natively() const {
    return step->codec.exact && step->channel->device().is_native(sum_);
  }

  /// The first stage of a task: it encodes, learns the other messages' sizes, and then chooses the route.
  bool announce(Task& task) {
    State& state = states_[task.item];
    if (!task.resumed()) state.size_of(step->rank()) = encode(task.item, state.outbox.of(task.room));
    const auto note = [&](int rank) { return object_bytes(state.size_of(rank)); };
    const auto own_note = [&](int /*to*/) { return note(step->rank()); };
    if (!step->codec.exact && !step->channel->host().all_to_all(task, own_note, note)) return false;
    require_within_bound(state);
    step->note_lag(step->bucket(task.item), state.kept());
    task.stage =
        state.may_sum && !gathering_sends_less(state, step->bucket(task.item).count) ? sums : gathers;
    return true;
  }

  std::span<std::byte> message_of(const Task& task, int rank) {
    State& state = states_[task.item];
    const Range place = rank == step->rank() ? state.outbox : state.place_of(rank);
    return place.of(task.room).first(state.size_of(rank).bytes);
  }

  bool gather(Task& task) {
    const State& state = states_[task.item];
    const auto message = [&, this](int rank) { return message_of(task, rank); };
    const bool in_place = state.outbox.begin == state.place_of(step->rank()).begin;
    if (!step->channel->device().all_gather(task, message, in_place ? state.stride : 0)) return false;
    return with_array(task, [&, this](std::span<float> mean) {
      if (keep_sparse(task.item, message)) return true;
      step->device.zero(std::as_writable_bytes(mean));
      step->mean_over_senders ? add_over_senders(message, mean)
                              : step->add_messages(step->device, codec(), message, mean);
      step->keep_common(step->bucket(task.item), mean);
      return true;
    });
  }

  bool sum_by_owner(Task& task) {
    State& state = states_[task.item];
    return with_array(task, [&, this](std::span<float> mean) {
      if (!task.resumed()) {
        decode(step->device, codec(), message_of(task, step->rank()), mean);
        state.owner_sum.start(*step->channel, step->device, mean, state.inbox.of(task.room));
      }
      if (!state.owner_sum.advance(task, *step->channel, step->device, mean)) return false;
      step->keep_common(step->bucket(task.item), mean);
      return true;
    });
  }

  bool reduce_whole(Task& task) {
    const std::span<float> mean =
        elements_in<float>(states_[task.item].inbox.of(task.room)).first(step->bucket(task.item).count);
    if (!task.resumed()) {
      step->device.zero(std::as_writable_bytes(mean));
      codec().decode_add(step->device, message_of(task, step->rank()), share(), mean);
    }
    if (!step->channel->device().all_reduce(task, std::as_writable_bytes(mean), sum_, {})) return false;
    step->keep_common(step->bucket(task.item), mean);
    return true;
  }

  /// Calls `use` with memory for a bucket's mean, which is the gradient's own if that is one array of floats.
  [[nodiscard]] bool with_array(const Task& task, FunctionRef<bool(std::span<float>)> use) const {
    const Bucket& bucket = step->bucket(task.item);
    const View home = std::same_as<T, float> && bucket.members.size() == 1
                          ? step->agreement.gradient(bucket.members[0].slot)
                          : View();
    const bool is_at_home = !home.empty() && home.holds<float>();
    // Even an empty lease puts the codec's scratch where `encode` has made room for it.
    const auto room = step->device.template scratch<float>(is_at_home ? 0 : bucket.count);
    return use(is_at_home ? home.as<float>() : room.span());
  }

  /// With feedback the codec reads the next residual, in which what it does not send then stays.
  Size encode(std::size_t index, std::span<std::byte> room) {
    const Bucket& bucket = step->bucket(index);
    const Feedback& feedback = step->feedback[index];
    const auto spare = step->device.template scratch<float>(feedback.residual.enabled() ? 0 : bucket.count);
    const std::span<float> input = feedback.residual.enabled() ? feedback.residual.next() : spare.span();
    const auto load = [&](D& worker, Range range) {
      step->load(worker, index, range, range.of(input),
                 step->votes.findings(bucket.tiles.begin + range.begin / D::tile_length));
    };
    const auto formula = [&](Range range) { return step->formula_of(index, range); };
    const std::size_t bytes =
        encode_lazy(step->device, codec(), LazyValues<D>{input, load, formula, &states_[index].hint}, room,
                    step->seed_of(index));
    const std::span<std::byte> message =
        room.first(checked_length(step->codec, bucket.count, bytes, room.size()));
    feedback.subtract(step->device, codec(), message, {0, bucket.count});
    return {bytes, kept_in(step->device, codec(), message, bucket.count)};
  }

  void add_over_senders(Parts message, std::span<float> mean) const {
    D& device = step->device;
    const auto senders = device.template scratch<float>(mean.size());
    const auto kept = device.template scratch<float>(most_kept(codec(), mean.size()));
    const auto indices = device.template scratch<std::uint32_t>(kept.span().size());
    device.zero(std::as_writable_bytes(senders.span()));
    for (int rank = 0; rank < step->ranks(); ++rank) {
      device.for_indices(unpack(device, codec(), message(rank), mean.size(), indices.span(), kept.span()),
                         AddSent{indices.span().data(), kept.span().data(), share(), mean.data(),
                                 senders.span().data(), mean.size()});
    }
    device.for_each(OverSenders{static_cast<float>(ranks())}, read_only(senders.span()), mean);
  }

  /// Returns false if the messages hold too many values for that.
  bool keep_sparse([[maybe_unused]] std::size_t index, [[maybe_unused]] Parts message) {
    if constexpr (on_host) {
      const Bucket& bucket = step->bucket(index);
      SparseSum& mean = states_[index].mean;
      if (!step->codec.selects || step->mean_over_senders || states_[index].kept() > mean.capacity())
        return false;
      mean.clear();
      for (int rank = 0; rank < step->ranks(); ++rank)
        mean.add(step->device, codec(), message(rank), bucket.count, share());
      step->keep_common(bucket, mean);
    }
    return on_host;
  }

  /// All ranks decide alike, in integers. They take it that each chose its indices independently.
  static bool gathering_sends_less(const State& state, std::size_t length) {
    Size most{0, 0};
    std::size_t untouched = length;
    for (const Size& size : state.sizes) {
      most = {std::max(most.bytes, size.bytes), std::max(most.kept, size.kept)};
      untouched = untouched * (length - size.kept) / length;
    }
    const std::size_t by_owner =
        OwnerSum<D>::bytes(most.kept, length) + OwnerSum<D>::bytes(length - untouched, length);
    return state.sizes.size() == 1 || most.bytes <= by_owner / state.sizes.size() + header_bytes;
  }

  void require_within_bound(const State& state) const {
    const auto longest = std::ranges::max_element(state.sizes, {}, &Size::bytes);
    if (longest->bytes <= state.outbox.size()) return;
    throw Mismatch(text("rank ",
                        step->channel->group().world_rank(static_cast<int>(longest - state.sizes.begin())),
                        " announced a message of ", longest->bytes,
                        " bytes, but this rank's codec writes at most ", state.outbox.size(), "."));
  }

  C codec_;
  Reduction sum_ = reduction_of<float, Op::sum>();
  std::vector<State> states_;
};

}  // namespace gradwire::detail
