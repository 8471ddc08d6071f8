// What an `Anchor` computes for each weight, on any device.

#pragma once

#include <concepts>

#include "gradwire/device/arithmetic.hpp"
#include "gradwire/step/user_writes.hpp"

namespace gradwire::detail {

/// Writes how far a weight has come from the anchor, as a gradient of the anchor, and returns the square of
/// that.
struct Delta {
  template <Value V>
  GRADWIRE_INLINE V operator()(const V& anchor, const V& weight, V& delta) const {
    delta = anchor - weight;
    return delta * delta;
  }
};

/// From a rank's weights to the mean of all ranks' weights, which is the anchor less the mean delta.
struct SquaredDistanceToMean {
  template <Value V>
  GRADWIRE_INLINE V operator()(const V& weight, const V& anchor, const V& mean_delta) const {
    const V distance = (anchor - weight) - mean_delta;
    return distance * distance;
  }
};

/// Moves the steps that a weight has taken since it was `sent` over to the new anchor. One that was not
/// finite when it was sent starts again from there.
template <Real T>
struct Rebase {
  T unwritten = unwritten_value<T>();

  template <Value V>
  GRADWIRE_INLINE void operator()(const V& anchor, const V& sent, V& weight) const {
    weight = anchor + select(finite_mask(sent), weight - sent, V(0));
  }

  /// A weight that the user has written stays. Afterwards `sent` is the anchor, except where a move is still
  /// owed.
  template <Value V>
  GRADWIRE_INLINE void operator()(const V& anchor, V& sent, const V& patch, V& weight) const {
    V moved = weight;
    (*this)(anchor, sent, moved);
    weight = select(patch == V(unwritten), moved, weight);
    sent = select(patch == V(unwritten), anchor, sent);
  }

 private:
  template <Value V>
  GRADWIRE_INLINE static auto finite_mask(const V& x) {
    if constexpr (std::same_as<T, float>) {
      return (to_bits(x) & infinity_bits) != infinity_bits;
    } else {
      return abs(x) <= V(0x1.fffffffffffffp1023);
    }
  }
};

}  // namespace gradwire::detail
