#pragma once

// Copies between a bucket's tensors and one array. A GPU makes all copies of a bucket in one launch.

#include <cstddef>

#include "gradwire/device/arithmetic.hpp"
#include "gradwire/step/buckets.hpp"

namespace gradwire::detail {

enum class Way : bool { pack, unpack };

/// Copies between `array`, which holds `range` of a bucket, and the tensors that `tensor_of` gives for its
/// slots. Where the two types differ, or there is a `factor`, the target's is `T`. An empty tensor is packed
/// as zeros, and not unpacked.
template <Real T, Device D>
void repack(const D& device, Way way, const Bucket& bucket, Range range, View array,
            FunctionRef<View(std::size_t slot)> tensor_of, T factor = 1) {
  const auto copy = [&](View from, View to) {
    if (from.type() == to.type() && factor == 1) return device.copy(from.bytes(), to.bytes());
    from.holds<float>() ? convert<T>(device, from.as<float>(), to.as<T>(), factor)
                        : widen(device, from, to.as<T>(), factor);
  };
  bucket.for_members(device, range, [&](const Member& member, Range run) {
    const View packed = part_of(array, run.within(range)), whole = tensor_of(member.slot);
    if (whole.empty()) return way == Way::pack ? device.zero(packed.bytes()) : void();
    const View tensor = part_of(whole, run.within(member.range));
    way == Way::pack ? copy(tensor, packed) : copy(packed, tensor);
  });
}

}  // namespace gradwire::detail
