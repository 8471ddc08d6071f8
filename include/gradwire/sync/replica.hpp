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

  [[nodiscard]] std::span<const Tensor> tensors() const { return table_->parameters(); }
  [[nodiscard]] std::span<const Tensor> buffers() const { return table_->buffers(); }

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

 private:
  [[nodiscard]] bool on_host(View values) const {
    return !holds_ || values.empty() || !holds_(values.bytes());
  }
  [[nodiscard]] View stand_in(View values, std::span<std::byte> room) const {
    return on_host(values) ? values : View(room.first(values.bytes().size()), values.type());
  }

  std::shared_ptr<const TensorTable> table_;
  std::function<bool(std::span<const std::byte>)> holds_;
  std::function<void(std::span<const std::byte>, std::span<std::byte>)> copy_;
};

template <class S>
concept HoldsReplica = Stateful<S> && requires(S& holder) {
  { holder.world() } -> std::convertible_to<AnyBackend&>;
  { holder.parameters() } -> std::convertible_to<AnyParameters>;
};

/// One rank's model and all that it remembers: a sync, a strategy or a `Trainer`, without its types.
struct Replica {
  template <HoldsReplica S>
  Replica(S& holder)
      : world(holder.world()),
        parameters(holder.parameters()),
        visit_state([&holder](StateVisitor visit) { holder.visit_state(visit); }) {}

  AnyBackend& world;
  AnyParameters parameters;
  std::function<void(StateVisitor)> visit_state;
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
  std::size_t longest = 0;
  const std::size_t count = each_buffer(
      [&](View values, detail::Range /*range*/) { longest = max(longest, values.bytes().size()); });
  if (count == 0 || replica.world.size() == 1) return;

  // In double, the mean of floats that are all alike is that float again.
  std::vector<double> sums(count + 1);
  const Buffer<std::byte> room = detail::allocate_on_host<std::byte>(longest);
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
