#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <type_traits>
#include <utility>
#include <vector>

#include "gradwire/step/dealt_share.hpp"
#include "gradwire/step/exchange.hpp"

namespace gradwire::detail {

/// For a selection `by_owner`: all-to-all, a sum by the owner of each `DealtShare`, a second selection from
/// that mean, and all-gather. Messages have a fixed size. With m bytes for all shares, a rank sends 2 m (N -
/// 1) / N.
template <class C, Real T, Device D>
class OwnerExchange final : public Exchange<T, D> {
 public:
  explicit OwnerExchange(C codec) : codec_(std::move(codec)) {}

  GRADWIRE_COLD void attach(StepContext<T, D>& context) override {
    step = &context;
    means_.clear();
    for (const Bucket& bucket : step->plan.buckets()) {
      const bool lists = on_host && bucket.compressed;
      means_.emplace_back(lists ? ranks() * codec().most_kept(share_of(bucket, 0).size()) : 0, ranks());
    }
  }

  void submit(std::size_t index) override {
    const Room room = room_for(step->bucket(index));
    ++step->unreported;
    step->channel->device().scheduler().submit(*this, step->codec_task(index), room.layout.bytes,
                                               room.inbox.size());
  }

  bool operator()(Task& task) {
    const Bucket& bucket = step->bucket(task.item);
    const Room room = room_for(bucket);
    const auto message_in = [&, this](Range box, int place, int owner) {
      return box.chunk(static_cast<std::size_t>(place), room.stride)
          .of(task.room)
          .first(bytes_of(share_of(bucket, owner)));
    };
    const int self = step->rank();
    const auto outgoing = [&](int owner) { return message_in(room.outbox, owner, owner); };
    const std::span<float> own =
        elements_in<float>(room.own.of(task.room)).first(share_of(bucket, self).size());
    Collectives& collectives = step->channel->device();
    if (task.stage == 0) {
      if (!task.resumed()) encode_terms(task.item, outgoing, own);
      if (!collectives.all_to_all(
              task, outgoing, [&](int from) { return message_in(room.inbox, from, self); },
              [&, this](ReadParts terms) { select_from_mean(task.item, terms, own, outgoing(self)); }))
        return false;
      --step->unreported;
      task.stage = 1;
    }
    if (!collectives.all_gather(task, outgoing, room.stride)) return false;
    keep(task.item, outgoing);
    return true;
  }

 private:
  using Exchange<T, D>::step;

  using AtStep = std::remove_cvref_t<decltype(codec_at(std::declval<const C&>(), 0))>;

  static constexpr bool on_host = std::same_as<D, Host>;

  /// Each box has a place for each rank. The outbox first holds this rank's terms, and then the means.
  struct Room {
    std::size_t stride;
    RoomLayout layout{};
    Range outbox{}, inbox{}, own{};
  };

  [[nodiscard]] decltype(auto) codec() const { return codec_at(codec_, step->applied_steps); }
  [[nodiscard]] std::size_t ranks() const { return static_cast<std::size_t>(step->ranks()); }
  [[nodiscard]] DealtShare share_of(const Bucket& bucket, int owner) const {
    return {bucket.count, ranks(), static_cast<std::size_t>(owner)};
  }
  [[nodiscard]] std::size_t bytes_of(DealtShare share) const {
    return share.size() == 0 ? 0 : codec().max_bytes(share.size());
  }

  /// The first share is the longest.
  [[nodiscard]] Room room_for(const Bucket& bucket) const {
    Room room{round_up(bytes_of(share_of(bucket, 0)), cache_line)};
    room.outbox = room.layout.add(ranks() * room.stride);
    room.inbox = room.layout.add(ranks() * room.stride);
    room.own = room.layout.add(share_of(bucket, 0).size() * sizeof(float));
    return room;
  }

  /// Calls `work(worker, share)` on all shares, which the device's threads divide among them.
  void for_shares(const Bucket& bucket, FunctionRef<void(D&, DealtShare)> work) const {
    step->device.in_parallel(bucket.count, [&, this](D& worker, Range part) {
      const Range owners{part.begin * ranks() / bucket.count, part.end * ranks() / bucket.count};
      step->plan.side_by_side(worker, owners, [&, this](std::size_t owner) {
        if (const DealtShare share = share_of(bucket, static_cast<int>(owner)); share.size() > 0)
          work(worker, share);
      });
    });
  }

  void encode(D& worker, std::size_t index, std::size_t owner, std::span<const float> values,
              std::span<std::byte> message) const {
    checked_length(step->codec, values.size(),
                   codec().encode(worker, values, message, derive(step->seed_of(index), owner)),
                   message.size());
  }

  /// What is not sent stays in the next residual. This rank's `own` share is not encoded.
  void encode_terms(std::size_t index, Parts message, std::span<float> own) const {
    const Bucket& bucket = step->bucket(index);
    const Carry& residual = step->feedback[index].residual;
    const auto spare = step->device.template scratch<float>(residual.enabled() ? 0 : bucket.count);
    const std::span<float> input = residual.enabled() ? residual.next() : spare.span();
    step->plan.for_each_tile(step->device, bucket.tiles, [&, this](D& worker, std::size_t tile) {
      const Range range = step->tile(tile).range;
      step->load(worker, index, range, range.of(input), step->votes.findings(tile));
    });
    for_shares(bucket, [&, this](D& worker, DealtShare share) {
      const auto owner = static_cast<int>(share.owner);
      if (owner == step->rank()) return copy_dealt(worker, share, input, own, false);
      const auto values = worker.template scratch<float>(share.size());
      copy_dealt(worker, share, input, values.span(), false);
      encode(worker, index, share.owner, values.span(), message(owner));
      if (residual.enabled())
        DealtMessages<AtStep>{codec(), share}.decode_add(worker, message(owner), -1, input);
    });
  }

  /// The owner keeps what its selection drops N times over, since it does so for all.
  void select_from_mean(std::size_t index, ReadParts terms, std::span<float> mean,
                        std::span<std::byte> message) const {
    if (mean.empty()) return;
    const Bucket& bucket = step->bucket(index);
    D& device = step->device;
    const auto all = static_cast<float>(ranks());
    convert<float>(device, mean, mean, 1 / all);
    const auto of_others = [&, this](int rank) {
      return rank == step->rank() ? std::span<const std::byte>() : terms(rank);
    };
    step->add_messages(device, codec(), of_others, mean);
    encode(device, index, static_cast<std::size_t>(step->rank()), mean, message);
    const Carry& residual = step->feedback[index].residual;
    if (!residual.enabled()) return;
    codec().decode_add(device, message, -1, mean);
    weigh(device, mean, all, {}, mean, &step->votes.findings(bucket.tiles.begin)->faults);
    copy_dealt(device, share_of(bucket, step->rank()), residual.next(), mean, true);
  }

  void keep(std::size_t index, Parts message) {
    const Bucket& bucket = step->bucket(index);
    if constexpr (on_host) {
      means_[index].clear();
      for (int owner = 0; owner < step->ranks(); ++owner)
        means_[index].add(step->device, DealtMessages<AtStep>{codec(), share_of(bucket, owner)},
                          message(owner), bucket.count, 1);
      step->keep_common(bucket, means_[index]);
    } else {
      const auto mean = step->device.template scratch<float>(bucket.count);
      step->device.zero(std::as_writable_bytes(mean.span()));
      for_shares(bucket, [&, this](D& worker, DealtShare share) {
        DealtMessages<AtStep>{codec(), share}.decode_add(worker, message(static_cast<int>(share.owner)), 1,
                                                         mean.span());
      });
      step->keep_common(bucket, mean.span());
    }
  }

  C codec_;
  std::vector<SparseSum> means_;  ///< By bucket, on the host.
};

}  // namespace gradwire::detail
