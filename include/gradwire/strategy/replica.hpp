#pragma once

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "gradwire/comm/backend.hpp"
#include "gradwire/comm/packets.hpp"
#include "gradwire/core/convert.hpp"
#include "gradwire/core/parameters.hpp"
#include "gradwire/core/state.hpp"
#include "gradwire/step/replica_check.hpp"

namespace gradwire {
namespace detail {

template <class S>
concept HoldsReplica = Stateful<S> && requires(S& holder) {
  { holder.world() } -> std::convertible_to<AnyBackend&>;
  { holder.parameters() } -> std::convertible_to<AnyParameters>;
};

/// A strategy whose ranks do not always hold the same weights.
template <class S>
concept Settles = requires(S& holder) {
  holder.settle();
  holder.unsettle();
  { holder.settled() } -> std::convertible_to<bool>;
};

template <class S>
concept IsRun = requires(S& holder, std::vector<std::string> keys) { holder.note_load(keys); };

/// One rank's model and all that it remembers: a sync, a strategy or a `Trainer`, without its types.
struct Replica {
  template <HoldsReplica S>
  Replica(S& holder)
      : world(holder.world()),
        parameters(holder.parameters()),
        visit_state([&holder](StateVisitor visit) { holder.visit_state(visit); }) {
    if constexpr (Settles<S>) {
      settle = [&holder] {
        const bool was_settled = holder.settled();
        holder.settle();
        return was_settled;
      };
      unsettle = [&holder] { holder.unsettle(); };
      settled = [&holder] { return holder.settled(); };
    }
    if constexpr (IsRun<S>) {
      visit_state = [&holder](StateVisitor visit) {
        holder.visit_state(visit);
        holder.visit_records(visit);
      };
      note_load = [&holder](const std::vector<std::string>& unused) { holder.note_load(unused); };
    }
  }

  /// Throws unless all ranks hold the weights of one whole step. They call this together, while settled.
  GRADWIRE_COLD void require_common_weights(std::string_view operation) const {
    if (const Framework* framework = parameters.table().framework()) framework->require_complete();
    struct Note {
      bool whole, restored_best;
    };
    WeightStatus& status = parameters.status();
    Channel& channel = world.channel();
    int torn = -1;
    bool restored_on_rank_0_alone = false;
    channel.run(operation, [&] {
      channel.meet(Call(operation), Note{status.whole(), std::exchange(status.restored_best, false)});
      for (int rank = 0; rank < channel.size(); ++rank) {
        if (!channel.note_of<Note>(rank).whole) torn = rank;
        restored_on_rank_0_alone |=
            channel.note_of<Note>(0).restored_best && !channel.note_of<Note>(rank).restored_best;
      }
      if (restored_on_rank_0_alone) broadcast_through_host(channel, parameters);
    });
    if (restored_on_rank_0_alone) {
      parameters.note_replaced([](const Tensor& /*tensor*/) { return true; });
      if (settle) settle();
    } else if (torn >= 0) {
      refuse_torn_weights(text(" on rank ", channel.group().world_rank(torn)));
    }
    if (status.checked) channel.run(operation, [&] { require_same_weights(channel, parameters); });
  }

  /// Runs `body` while the tensors hold the weights that all ranks share. All ranks call this together.
  void while_settled(FunctionRef<void()> body) const {
    if (!settle || settle()) return body();
    try {
      body();
    } catch (...) {
      try {
        unsettle();
      } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the first error is the cause
      }
      throw;
    }
    unsettle();
  }

  AnyBackend& world;
  AnyParameters parameters;
  std::function<void(StateVisitor)> visit_state;
  std::function<bool()> settle;  ///< Returns whether it had been settled before.
  std::function<void()> unsettle;
  std::function<bool()> settled;
  /// Of a `Trainer`. It gets the keys of a checkpoint that nobody has asked for.
  std::function<void(const std::vector<std::string>&)> note_load;
};

}  // namespace detail

/// Gives all ranks of a sync or strategy the mean of their floating buffers, over those that `contribute`.
/// All ranks call this together.
GRADWIRE_COLD inline void average_buffers(const detail::Replica& replica, bool contribute = true) {
  const auto each_buffer = [&](detail::FunctionRef<void(View, detail::Range)> use) {
    detail::Range range;
    for (const Tensor& buffer : replica.parameters.buffers()) {
      if (!detail::is_floating(buffer.weights.type())) continue;
      range = {range.end, range.end + buffer.weights.size()};
      use(buffer.weights, range);
    }
    return range.end;
  };
  const std::size_t count = each_buffer([](View /*values*/, detail::Range /*range*/) {});
  if (count == 0 || replica.world.size() == 1) return;

  // In double, the mean of floats that are all alike is that float again.
  std::vector<double> sums(count + 1);
  const Buffer<std::byte> room = replica.parameters.room_for_one();
  if (contribute) {
    sums.back() = 1;
    each_buffer([&](View values, detail::Range range) {
      detail::to_doubles(replica.parameters.fetch(values, room.span()), range.of(std::span(sums)));
    });
  }
  detail::Channel& channel = replica.world.channel();
  channel.run("average_buffers", [&] {
    channel.meet(detail::Call("average_buffers", DType::f64, count));
    channel.host().all_reduce(std::as_writable_bytes(std::span(sums)),
                              detail::reduction_of<double, Op::sum>());
  });
  const double contributors = sums.back();
  if (contributors == 0) return;
  for (double& sum : sums) sum /= contributors;
  each_buffer([&](View values, detail::Range range) {
    replica.parameters.store(values, room.span(),
                             [&](View to) { detail::from_doubles(range.of(std::span(sums)), to); });
  });
  replica.parameters.status().keep_buffers();
}

}  // namespace gradwire
