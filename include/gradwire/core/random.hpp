#pragma once

// Counter-based random numbers: a draw is a hash of a key and an index, so it needs no state and comes out
// the same on every device, in any order.

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <span>

#include "gradwire/core/math.hpp"

namespace gradwire::detail {

/// The output function of SplitMix64 (Steele, Lea and Flood, 2014).
GRADWIRE_INLINE std::uint64_t mix64(std::uint64_t x) {
  x += 0x9e37'79b9'7f4a'7c15;
  x = (x ^ (x >> 30U)) * 0xbf58'476d'1ce4'e5b9;
  x = (x ^ (x >> 27U)) * 0x94d0'49bb'1331'11eb;
  return x ^ (x >> 31U);
}

/// The key of the stream that `path` names under `key`, such as a step, then a rank.
template <std::integral... Index>
GRADWIRE_INLINE std::uint64_t derive(std::uint64_t key, Index... path) {
  ((key = mix64(mix64(key) + static_cast<std::uint64_t>(path))), ...);
  return key;
}

/// 32 random bits for each lane of `counter`, by two xorshift-multiply rounds. The high bits are the best.
template <Value U>
GRADWIRE_INLINE U draw(const U& counter) {
  const U once = (counter ^ (counter >> 16U)) * 0x7feb'352dU;
  return (once ^ (once >> 15U)) * 0x846c'a68bU;
}

/// A hash that tells accidental differences apart. It is not cryptographic.
[[gnu::noinline]] inline std::uint64_t hash_bytes(std::span<const std::byte> bytes, std::uint64_t hash = 0) {
  hash = derive(hash, bytes.size());
  for (std::size_t at = 0; at < bytes.size(); at += sizeof hash) {
    std::uint64_t word = 0;
    std::memcpy(&word, &bytes[at], bytes.size() - at < sizeof word ? bytes.size() - at : sizeof word);
    hash = mix64(hash ^ word);
  }
  return hash;
}

}  // namespace gradwire::detail
