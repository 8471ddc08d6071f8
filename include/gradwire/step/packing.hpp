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

/// Copies `range` of a bucket between `array` and the tensors that `tensor_of` gives for its slots. An empty
/// tensor is left out.
template <Real T, Device D>
void repack(const D& device, Way way, const Bucket& bucket, Range range, std::span<T> array,
            FunctionRef<View(std::size_t slot)> tensor_of) {
  const auto copy_all = [&](FunctionRef<void(std::span<const T>, std::span<T>)> copy) {
    for (const Member& member : bucket.members) {
      const Range part = member.range.intersect(range);
      const View whole = part.empty() ? View() : tensor_of(member.slot);
      if (whole.empty()) continue;
      const View tensor = whole.subview(part.begin - member.range.begin, part.size());
      if (!tensor.holds<T>()) {
        way == Way::pack ? widen(device, tensor, part.of(array)) : narrow(device, part.of(array), tensor);
      } else if (tensor.as<T>().data() != part.of(array).data()) {
        way == Way::pack ? copy(tensor.as<T>(), part.of(array)) : copy(part.of(array), tensor.as<T>());
      }
    }
  };
  if constexpr (std::same_as<D, Host>) {
    copy_all([&](std::span<const T> from, std::span<T> to) { convert<T>(device, from, to); });
  } else {
    typename D::template Batch<T, CopyElement, const T, T> batch(device, bucket.members.size());
    copy_all([&](std::span<const T> from, std::span<T> to) { batch.add(CopyElement{}, from, to); });
    batch.finish();
  }
}

}  // namespace gradwire::detail
