#pragma once

// Copies between a bucket's tensors and one array. A GPU makes all copies of a bucket in one launch.

#include <concepts>
#include <cstddef>
#include <span>

#include "gradwire/device/arithmetic.hpp"
#include "gradwire/step/buckets.hpp"

namespace gradwire::detail {

struct CopyElement {
  GRADWIRE_INLINE static bool start() { return true; }

  template <Value V>
  GRADWIRE_INLINE void operator()(const V& from, V& to) const {
    to = from;
  }
};

enum class Way : bool { pack, unpack };

template <Real T, Device D>
void copy_or_widen(const D& device, View from, View to, FunctionRef<void(View, View)> copy_same_type) {
  if (same_view(from, to)) return;
  if (from.type() == to.type()) return copy_same_type(from, to);
  from.holds<float>() ? convert<T>(device, from.as<float>(), to.as<T>()) : widen(device, from, to.as<T>());
}

/// Copies between `array`, which holds `range` of a bucket, and the tensors that `tensor_of` gives for its
/// slots. Where the two types differ, the target's is `T`. An empty tensor is packed as zeros, and not
/// unpacked.
template <Real T, Device D>
void repack(const D& device, Way way, const Bucket& bucket, Range range, View array,
            FunctionRef<View(std::size_t slot)> tensor_of) {
  const auto copy_all = [&](FunctionRef<void(View, View)> copy_same_type) {
    const auto copy = [&](View from, View to) { copy_or_widen<T>(device, from, to, copy_same_type); };
    bucket.for_members(range, [&](const Member& member, Range run) {
      const View packed = part_of(array, run.within(range)), whole = tensor_of(member.slot);
      if (whole.empty()) return way == Way::pack ? device.zero(packed.bytes()) : void();
      const View tensor = part_of(whole, run.within(member.range));
      way == Way::pack ? copy(tensor, packed) : copy(packed, tensor);
    });
  };
  if constexpr (!std::same_as<D, Host>) {
    if (bucket.members.size() > 1) {
      return visit_tensor<T>(array.holds<float>() ? View(std::span<T>()) : array, [&]<class E>(
                                                                                      std::span<E> /*type*/) {
        typename D::template Batch<T, CopyElement, const E, E> batch(device, bucket.members.size());
        copy_all([&](View from, View to) { batch.add(CopyElement{}, read_only(from.as<E>()), to.as<E>()); });
        batch.finish();
      });
    }
  }
  copy_all([&](View from, View to) { device.copy(from.bytes(), to.bytes()); });
}

}  // namespace gradwire::detail
