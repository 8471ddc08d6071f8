#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "gradwire/comm/packets.hpp"
#include "gradwire/core/algorithms.hpp"
#include "gradwire/core/convert.hpp"
#include "gradwire/core/copy.hpp"
#include "gradwire/step/broadcast.hpp"
#include "gradwire/step/replica_check.hpp"
#include "gradwire/step/soundness.hpp"
#include "gradwire/strategy/strategy.hpp"

namespace gradwire {
namespace detail {

template <class S>
concept IsErased = requires(S& s) {
  { s.erased() } -> std::same_as<StrategyInterface&>;
};

/// A borrowed sync, strategy or `Trainer`, and so one rank's copy of the model with all its state. Each of
/// those converts to a `Replica`, and `->` leads to its `StrategyInterface`.
class Replica {
 public:
  template <HoldsReplica S>
  Replica(S& holder) : world(holder.world()), parameters(holder.parameters()) {
    if constexpr (IsErased<S>) {
      target_ = &holder.erased();
    } else {
      adapter_ = std::make_shared<StrategyAdapter<S&>>(holder);
      target_ = adapter_.get();
    }
  }

  StrategyInterface* operator->() const { return target_; }
  StrategyInterface& operator*() const { return *target_; }

  /// The same among the ranks that write files together. See `AnyBackend::fixed_ranks`.
  [[nodiscard]] Replica among_fixed_ranks() const { return {*this, world.fixed_ranks()}; }

  /// Throws unless all ranks hold the weights of one whole step. They call this together, while settled. A
  /// caller that `compares` the weights itself only learns that they are whole.
  GRADWIRE_COLD void require_common_weights(std::string_view operation, bool compares = false) const {
    if (const Framework* framework = parameters.table().framework()) framework->require_complete();
    struct Note {
      bool whole, restored_best;
      std::uint64_t hash = 0;
    };
    WeightStatus& status = parameters.status();
    const bool restored_best = std::exchange(status.restored_best, false);
    int torn = -1;
    bool restored_on_rank_0_alone = false, differ = false;
    run_jointly(world.channel(), operation, [&](Channel& channel) {
      Note own{status.whole(), restored_best};
      if (status.checked && !compares && own.whole && channel.size() > 1) {
        parameters.follow_weights();
        for (const Tensor& tensor : parameters.tensors())
          own.hash = derive(own.hash, checksum_of(parameters, tensor.weights));
      }
      channel.meet(Call(operation), own);
      torn = -1;
      restored_on_rank_0_alone = differ = false;
      for (int rank = 0; rank < channel.size(); ++rank) {
        const auto note = channel.note_of<Note>(rank);
        if (!note.whole) torn = channel.group().world_rank(rank);
        restored_on_rank_0_alone |= channel.note_of<Note>(0).restored_best && !note.restored_best;
        differ |= note.hash != own.hash;
      }
      if (restored_on_rank_0_alone) broadcast_through_host(channel, parameters);
    });
    if (restored_on_rank_0_alone) {
      parameters.note_replaced([](const Tensor& /*tensor*/) { return true; });
      target_->settle();
    } else if (torn >= 0) {
      refuse_torn_weights(text(" on rank ", torn));
    }
    // Only after a difference do ranks compare tensor by tensor, to name the one that differs.
    if (status.checked && differ)
      run_jointly(world.channel(), operation,
                  [&](Channel& channel) { require_same_weights(channel, parameters); });
  }

  /// Runs `body` while the tensors hold the ranks' common weights. All ranks call this together.
  void while_settled(FunctionRef<void()> body) const {
    const bool was_settled = target_->settled();
    target_->settle();
    if (was_settled) return body();
    try {
      body();
    } catch (...) {
      try {
        target_->unsettle();
      } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the first error is the cause
      }
      throw;
    }
    target_->unsettle();
  }

  AnyBackend& world;
  AnyParameters parameters;

 private:
  Replica(const Replica& other, AnyBackend& ranks)
      : world(ranks), parameters(other.parameters), adapter_(other.adapter_), target_(other.target_) {}

  std::shared_ptr<StrategyInterface> adapter_;  ///< Is null for an `AnyStrategy`, which owns its adapter.
  StrategyInterface* target_ = nullptr;
};

/// Gives all ranks the mean of the floating buffers of those ranks that `contribute`. If none does, the mean
/// is over all ranks with `all_if_none`, and otherwise nothing changes.
GRADWIRE_COLD inline void share_mean_buffers(const Replica& replica, bool contribute, bool all_if_none) {
  const auto each_buffer = [&](FunctionRef<void(View, Range)> use) {
    Range range;
    for (const Tensor& buffer : replica.parameters.buffers()) {
      if (!is_floating(buffer.weights.type())) continue;
      range = {range.end, range.end + buffer.weights.size()};
      use(buffer.weights, range);
    }
    return range.end;
  };
  // In double, the mean of floats that are all alike is that float again.
  std::vector<double> sums(each_buffer([](View /*values*/, Range /*range*/) {}));
  if (sums.empty() || replica.world.size() == 1) return;
  const Buffer<std::byte> room = replica.parameters.room_for_one();
  int contributors = 0;
  run_jointly(replica.world.channel(), "average_buffers", [&](Channel& channel) {
    contributors = 0;
    fill_with(sums, 0);
    channel.meet(Call("average_buffers", DType::f64, sums.size()), contribute);
    for (int rank = 0; rank < channel.size(); ++rank) contributors += channel.note_of<bool>(rank) ? 1 : 0;
    if (contributors == 0 && all_if_none) contributors = channel.size();
    if (contribute || contributors == channel.size()) {
      each_buffer([&](View values, Range range) {
        to_doubles(replica.parameters.fetch(values, room.span()), range.of(std::span(sums)));
      });
    }
    channel.host().all_reduce(array_bytes(sums), reduction_of<double, Op::sum>());
  });
  if (contributors == 0) return;
  for (double& sum : sums) sum /= contributors;
  each_buffer([&](View values, Range range) {
    replica.parameters.store(values, room.span(),
                             [&](View to) { from_doubles(range.of(std::span(sums)), to); });
  });
  replica.parameters.status().keep_buffers();
}

}  // namespace detail

/// Gives all ranks of a sync or strategy the mean of their floating buffers, over those that `contribute`.
/// All ranks call this together.
GRADWIRE_COLD inline void average_buffers(const detail::Replica& replica, bool contribute = true) {
  detail::share_mean_buffers(replica, contribute, false);
}

}  // namespace gradwire
