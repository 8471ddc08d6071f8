#pragma once

// Rounding to 16 bits that is right on average (Gupta et al., 2015), so that updates which are too small for
// such weights still add up.

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <span>

#include "gradwire/core/random.hpp"
#include "gradwire/device/arithmetic.hpp"

namespace gradwire::detail {

/// One of the two values of type `E` around `x`, each the likelier the nearer it is.
template <Float16 E, Value V>
GRADWIRE_INLINE V round_at_random(const V& x, const Bits<V>& random) {
  constexpr unsigned dropped_bits = std::same_as<E, Half> ? 13 : 16;
  // Subnormal halves are spaced like the least normal ones, so they are rounded among those.
  constexpr float least_normal = std::same_as<E, Half> ? 0x1p-14f : 0.0f;
  const V lift = select(abs(x) < least_normal, V(least_normal), V(0));
  const Bits<V> noisy = to_bits(abs(x) + lift) + (random >> (32 - dropped_bits));
  const V magnitude = from_bits(noisy >> dropped_bits << dropped_bits) - lift;
  return select((to_bits(x) & infinity_bits) == infinity_bits, x,
                from_bits(to_bits(magnitude) | (to_bits(x) & sign_bit)));
}

template <Float16 E>
struct RoundAtRandom {
  using Result = void;

  const float* from;
  E* to;
  std::uint32_t counter;  ///< Of the first value's draw.

  GRADWIRE_INLINE void operator()(std::size_t i) const {
    to[i] = E(round_at_random<E>(from[i], draw(counter + static_cast<std::uint32_t>(i))));
  }

  /// The host's loop.
  template <class Set>
  GRADWIRE_HOST_INLINE static void run(const RoundAtRandom& job, std::size_t count) {
    using P = Pack<float, Set>;
    std::size_t i = 0;
    for (; i + P::lanes <= count; i += P::lanes) {
      const Bits<P> counters = lane_indices<Bits<P>>() + (job.counter + static_cast<std::uint32_t>(i));
      store(round_at_random<E>(load<P>(job.from + i), draw(counters)), job.to + i);
    }
    for (; i < count; ++i) job(i);
  }
};

/// Writes floats to a 16-bit tensor. Value i takes draw number `counter + i`, on every device.
template <Device D>
void narrow_at_random(const D& device, std::span<const float> from, View to, std::uint32_t counter) {
  const auto round_to = [&]<class E>(std::span<E> narrow) {
    const RoundAtRandom<E> job{from.data(), narrow.data(), counter};
    if constexpr (std::same_as<D, Host>) {
      run_kernel<RoundAtRandom<E>>(device.isa(), job, from.size());
    } else {
      device.for_indices(from.size(), job);
    }
  };
  to.holds<Half>() ? round_to(to.as<Half>()) : round_to(to.as<BFloat16>());
}

}  // namespace gradwire::detail
