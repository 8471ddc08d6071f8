#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <span>

#include "gradwire/core/buffer.hpp"
#include "gradwire/core/inline.hpp"

namespace gradwire::detail {

/// Arrays that the next loop will read. A loop that only computes, such as one that decodes into the cache,
/// asks for a little of them at each turn, so that memory is not idle meanwhile. They are never dereferenced.
struct ReadAhead {
  std::array<std::span<const std::byte>, 3> arrays{};

  /// About as much as memory delivers while 256 values are decoded.
  GRADWIRE_HOST_INLINE void fetch_some() {
    for (std::span<const std::byte>& array : arrays) {
      const std::size_t bytes = std::min(array.size(), 8 * cache_line);
      for (std::size_t at = 0; at < bytes; at += cache_line) __builtin_prefetch(array.data() + at, 0, 2);
      array = array.subspan(bytes);
    }
  }
};

}  // namespace gradwire::detail
