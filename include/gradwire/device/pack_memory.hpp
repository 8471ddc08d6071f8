#pragma once

// Loads and stores of packs, at any alignment, converting between the stored and the computed type.

#include <concepts>
#include <cstdint>
#include <cstring>

#include "gradwire/core/dtype.hpp"
#include "gradwire/device/pack.hpp"

namespace gradwire::detail {

template <class P, class Stored>
GRADWIRE_HOST_INLINE P load(const Stored* from) {
  if constexpr (Float16<Stored>) {
    const auto codes = load<Bits<P>>(reinterpret_cast<const std::uint16_t*>(from));
    if constexpr (std::same_as<Stored, Half>) {
      return half_value(codes);
    } else {
      return bfloat_value(codes);
    }
  } else {
    Vector<Stored, P::lanes> stored;
    std::memcpy(&stored, from, sizeof stored);
    return P(__builtin_convertvector(stored, typename P::Raw));
  }
}

template <class P, class Stored>
GRADWIRE_HOST_INLINE void store(const P& pack, Stored* to) {
  if constexpr (std::same_as<Stored, Half>) {
    store(half_code(pack), reinterpret_cast<std::uint16_t*>(to));
  } else if constexpr (std::same_as<Stored, BFloat16>) {
    store(bfloat_code(pack), reinterpret_cast<std::uint16_t*>(to));
  } else {
    using Raw = Vector<Stored, P::lanes>;
    const Raw stored = __builtin_convertvector(pack.raw, Raw);
    std::memcpy(to, &stored, sizeof stored);
  }
}

/// Asks for memory that a loop will reach soon. The processor's own prefetcher stops at every page, which
/// leaves one core well short of the bandwidth that it could have.
template <class Stored>
GRADWIRE_HOST_INLINE void prefetch_ahead(const Stored* at, std::size_t more_bytes = 0) {
  constexpr std::uintptr_t distance = 2048;
  // By integers, since the address may lie past the end of the array.
  const std::uintptr_t address = reinterpret_cast<std::uintptr_t>(at) + distance + more_bytes;
  __builtin_prefetch(reinterpret_cast<const void*>(address));  // NOLINT(performance-no-int-to-ptr)
}

/// 0, 1, 2 and so on.
template <class P>
GRADWIRE_HOST_INLINE P lane_indices() {
  constexpr std::array<std::int32_t, 8> indices{0, 1, 2, 3, 4, 5, 6, 7};
  static_assert(P::lanes <= indices.size());
  return load<P>(indices.data());
}

}  // namespace gradwire::detail
