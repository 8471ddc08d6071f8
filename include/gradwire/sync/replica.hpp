#pragma once

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "gradwire/comm/backend.hpp"
#include "gradwire/core/convert.hpp"
#include "gradwire/core/parameters.hpp"
#include "gradwire/core/state.hpp"

namespace gradwire {
namespace detail {

/// A `Parameters` without its types, for plain code that works on the host.
class AnyParameters {
 public:
  template <Real T, Device D>
  AnyParameters(const Parameters<T, D>& parameters) : table_(parameters.table()) {
    if constexpr (!std::same_as<D, Host>) {
      holds_ = [device = parameters.device()](std::span<const std::byte> bytes) {
        return device.holds(bytes);
      };
      copy_ = [device = parameters.device()](std::span<const std::byte> from, std::span<std::byte> to) {
        device.download(from, to);  // A GPU tells the direction from the addresses.
      };
    }
  }

  /// Before the weights in `tensors` are read or written.
  void follow_weights() const { table_->follow_weights(); }

  [[nodiscard]] std::span<const Tensor> tensors() const { return table_->parameters(); }
  [[nodiscard]] std::span<const Tensor> buffers() const {
    follow_weights();
    return table_->buffers();
  }

  /// `values` in host memory: where they lie, or else in `room`.
  [[nodiscard]] View fetch(View values, std::span<std::byte> room) const {
    const View near = stand_in(values, room);
    if (!on_host(values)) copy_(values.bytes(), near.bytes());
    return near;
  }

  /// Calls `write` on host memory, which is or then goes to `values`.
  void store(View values, std::span<std::byte> room, FunctionRef<void(View)> write) const {
    const View near = stand_in(values, room);
    write(near);
    if (!on_host(values)) copy_(near.bytes(), values.bytes());
  }

  /// Parameters first, then buffers.
  void for_each(FunctionRef<void(const Tensor&)> use) const {
    follow_weights();
    for (const Tensor& tensor : tensors()) use(tensor);
    for (const Tensor& tensor : buffers()) use(tensor);
  }

  /// Enough for `fetch` or `store` of any one tensor or gradient. Pages that stay unused cost nothing.
  [[nodiscard]] Buffer<std::byte> room_for_one() const {
    std::size_t longest = 0;
    for_each([&](const Tensor& tensor) { longest = max(longest, tensor.weights.size()); });
    return allocate_on_host<std::byte>(longest * sizeof(double));
  }

 private:
  [[nodiscard]] bool on_host(View values) const {
    return !holds_ || values.empty() || !holds_(values.bytes());
  }
  [[nodiscard]] View stand_in(View values, std::span<std::byte> room) const {
    return on_host(values) ? values : View(room.first(values.bytes().size()), values.type());
  }

  std::shared_ptr<TensorTable> table_;
  std::function<bool(std::span<const std::byte>)> holds_;
  std::function<void(std::span<const std::byte>, std::span<std::byte>)> copy_;
};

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
    }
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
}

}  // namespace gradwire
