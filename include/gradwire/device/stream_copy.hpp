#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

#include "gradwire/core/buffer.hpp"
#include "gradwire/device/simd.hpp"

namespace gradwire::detail {

/// An array this long will have left the cache before anybody reads it again.
inline constexpr std::size_t beyond_cache_bytes = 32 << 20;

/// A copy that writes past the cache where the processor can, and so does not first read what it overwrites.
inline void stream_copy(std::span<const std::byte> from, std::byte* to) {
  std::size_t done = 0;
#if defined(__x86_64__) && !defined(__CUDA_ARCH__)
  using Lanes = Vector<long long, 2>;  // NOLINT(google-runtime-int): the builtin's own type
  done = std::min(from.size(), -reinterpret_cast<std::uintptr_t>(to) % cache_line);
  std::memcpy(to, from.data(), done);
  // A load stalls behind a pending store to the same place in another page, so the loads keep clear of those.
  const auto lead =
      (reinterpret_cast<std::uintptr_t>(to) - reinterpret_cast<std::uintptr_t>(from.data())) % 4096;
  const bool backward = lead != 0 && lead < 2048;
  const std::size_t lines = (from.size() - done) / cache_line;
  const auto place = [&](std::size_t line) {
    return done + (backward ? lines - 1 - line : line) * cache_line;
  };
  for (std::size_t line = 0; line < lines; ++line) {
    __builtin_prefetch(&from[place(std::min(line + 32, lines - 1))]);
    std::array<Lanes, cache_line / sizeof(Lanes)> words;
    GRADWIRE_UNROLL
    for (std::size_t i = 0; i < words.size(); ++i)
      std::memcpy(&words[i], &from[place(line) + i * sizeof(Lanes)], sizeof(Lanes));
    GRADWIRE_UNROLL
    for (std::size_t i = 0; i < words.size(); ++i) {
#if defined(__clang__)
      __builtin_nontemporal_store(words[i], reinterpret_cast<Lanes*>(to + place(line)) + i);
#else
      __builtin_ia32_movntdq(reinterpret_cast<Lanes*>(to + place(line)) + i, words[i]);
#endif
    }
  }
  done += lines * cache_line;
  __builtin_ia32_sfence();
#endif
  std::memcpy(to + done, from.data() + done, from.size() - done);
}

}  // namespace gradwire::detail
