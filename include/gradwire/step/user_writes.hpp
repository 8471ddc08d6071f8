// Finds and takes over what the user has written to a tensor of which gradwire keeps a copy. A weight was
// written if it is no longer the rounding of the value that gradwire last put there. All others keep the
// precision of the copy.

#pragma once

#include <span>

#include "gradwire/core/copy.hpp"
#include "gradwire/device/arithmetic.hpp"

namespace gradwire::detail {

/// `shown` is the value that was put into a tensor of `Stored`, which now holds `weight`.
template <Floating Stored, Value V>
GRADWIRE_INLINE auto was_written(const V& weight, const V& shown) {
  if constexpr (std::same_as<Stored, Half>) {
    return to_bits(weight) != to_bits(half_value(half_code(shown)));
  } else if constexpr (std::same_as<Stored, BFloat16>) {
    return to_bits(weight) != to_bits(bfloat_value(bfloat_code(shown)));
  } else if constexpr (std::same_as<Stored, float>) {
    return to_bits(weight) != to_bits(shown);
  } else {
    return weight != shown;
  }
}

template <Floating Stored>
struct CountWrites {
  template <Value V>
  GRADWIRE_INLINE V operator()(const V& weight, const V& shown) const {
    return select(was_written<Stored>(weight, shown), V(1), V(0));
  }
};

template <Floating Stored>
struct TakeWrites {
  template <Value V>
  GRADWIRE_INLINE void operator()(const V& weight, V& shown) const {
    shown = select(was_written<Stored>(weight, shown), weight, shown);
  }

  template <Value V>
  GRADWIRE_INLINE void operator()(const V& weight, const V& shown, V& to) const {
    to = select(was_written<Stored>(weight, shown), weight, to);
  }
};

/// A tensor, or a part of one, beside the values that gradwire last put there.
template <Real T>
struct ShownTensor {
  View weights;
  std::span<T> shown;
  bool replaced = false;  ///< All of it counts as written.

  /// Adds the number of weights that were written to `total`, in the device's memory.
  template <Device D>
  void count_writes(const D& device, double* total) const {
    visit_tensor<T>(weights, [&]<class E>(std::span<E> values) {
      device.template accumulate<T>(total, CountWrites<E>{}, read_only(values), read_only(shown));
    });
  }

  /// Puts the weights that were written into another array.
  template <Device D>
  void copy_writes(const D& device, std::span<T> to) const {
    if (replaced) return widen(device, weights, to);
    visit_tensor<T>(weights, [&]<class E>(std::span<E> values) {
      device.template for_each<T>(TakeWrites<E>{}, read_only(values), read_only(shown), to);
    });
  }

  /// Puts them into `shown`, after which they no longer count as written.
  template <Device D>
  void take_writes(const D& device) const {
    if (replaced || weights.holds<T>()) return widen(device, weights, shown);
    if constexpr (std::same_as<T, float>) {
      weights.holds<Half>()
          ? device.for_each(TakeWrites<Half>{}, read_only(weights.as<Half>()), shown)
          : device.for_each(TakeWrites<BFloat16>{}, read_only(weights.as<BFloat16>()), shown);
    }
  }
};

/// A patch is an array of weights in which those that were not written have this in every byte. That is a
/// finite number, which no compiler flag assumes away, and too large for any model.
inline constexpr std::byte unwritten_byte{0xfe};

template <Real T>
T unwritten_value() {
  T value = 0;
  Host::fill(object_bytes(value), unwritten_byte);
  return value;
}

template <Real T>
struct CountPatched {
  T unwritten;

  template <Value V>
  GRADWIRE_INLINE V operator()(const V& patch) const {
    return select(patch == V(unwritten), V(0), V(1));
  }
};

template <Real T>
struct ApplyPatch {
  T unwritten;

  template <Value V>
  GRADWIRE_INLINE void operator()(const V& patch, V& weight) const {
    weight = select(patch == V(unwritten), weight, patch);
  }
};

template <Real T, Device D>
void clear_patch(const D& device, std::span<T> patch) {
  device.fill(std::as_writable_bytes(patch), unwritten_byte);
}

template <Real T, Device D>
void apply_patch(const D& device, std::span<T> patch, std::span<T> weights) {
  device.template for_each<T>(ApplyPatch<T>{unwritten_value<T>()}, read_only(patch), weights);
}

}  // namespace gradwire::detail
