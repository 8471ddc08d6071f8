#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

#include "gradwire/core/buffer.hpp"
#include "gradwire/device/pack_memory.hpp"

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
  for (; done + cache_line <= from.size(); done += cache_line) {
    prefetch_ahead(&from[done]);
    GRADWIRE_UNROLL
    for (std::size_t at = 0; at < cache_line; at += sizeof(Lanes)) {
      Lanes word;
      std::memcpy(&word, &from[done + at], sizeof word);
#if defined(__clang__)
      __builtin_nontemporal_store(word, reinterpret_cast<Lanes*>(to + done + at));
#else
      __builtin_ia32_movntdq(reinterpret_cast<Lanes*>(to + done + at), word);
#endif
    }
  }
  __builtin_ia32_sfence();
#endif
  std::memcpy(to + done, from.data() + done, from.size() - done);
}

}  // namespace gradwire::detail
