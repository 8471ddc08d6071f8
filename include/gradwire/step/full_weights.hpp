#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <span>

#include "gradwire/device/stochastic_rounding.hpp"
#include "gradwire/step/user_writes.hpp"

namespace gradwire::detail {

/// Gives an update some weights as `T`. 16-bit weights are too coarse to add small updates to, so they either
/// have master weights, or are widened for the update and then rounded at random.
template <Real T>
class FullWeights {
 public:
  FullWeights() = default;

  template <Device D>
  GRADWIRE_COLD FullWeights(const D& device, View weights, bool with_master)
      : rounds_(!weights.holds<T>() && !with_master) {
    if (weights.holds<T>() || rounds_) return;
    master_ = device.template allocate<T>(weights.size());
    widen(device, weights, master_.span());
  }

  [[nodiscard]] std::span<T> master() const { return master_.span(); }
  [[nodiscard]] bool needs_room() const { return rounds_; }

  /// What the user has written to a `part` of the `weights` replaces its master weights, if it has any.
  template <Device D>
  void take_writes(const D& device, View weights, Range part) const {
    if (!master_.empty()) ShownTensor<T>{part_of(weights, part), part.of(master())}.take_writes(device);
  }

  /// The values that an update of that part reads and writes. If it `needs_room`, that is as long as the
  /// part.
  template <Device D>
  [[nodiscard]] std::span<T> open(const D& device, View weights, Range part, std::span<T> room) const {
    if (weights.holds<T>()) return part.of(weights.as<T>());
    take_writes(device, weights, part);
    if (!rounds_) return part.of(master());
    widen(device, part_of(weights, part), room);
    return room;
  }

  /// Writes those `values` back to their part of the weights. `counter` is that of `narrow_at_random`.
  template <Device D>
  void close(const D& device, std::span<T> values, View part, [[maybe_unused]] std::uint32_t counter) const {
    if constexpr (std::same_as<T, float>) {
      if (rounds_) return narrow_at_random(device, values, part, counter);
    }
    if (!master_.empty()) narrow(device, values, part);
  }

 private:
  bool rounds_ = false;
  Buffer<T> master_;
};

}  // namespace gradwire::detail
