#pragma once

// The checks that every device makes on the arguments of its loops.

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <type_traits>

#include "gradwire/core/dtype.hpp"
#include "gradwire/core/error.hpp"

namespace gradwire::detail {

GRADWIRE_COLD [[noreturn]] inline void refuse_lengths(std::initializer_list<std::size_t> lengths) {
  throw InvalidArgument(
      text("a loop got spans of different length: ", std::min(lengths), " and ", std::max(lengths), "."));
}

template <std::same_as<std::size_t>... Sizes>
std::size_t common_length(std::size_t first, Sizes... others) {
  if (((others != first) || ...)) refuse_lengths({first, others...});
  return first;
}

inline void require_room(std::size_t have, std::size_t need) {
  if (have < need)
    throw InvalidArgument(text("a device got a span of ", have, " elements, and needs ", need, "."));
}

GRADWIRE_COLD [[noreturn]] inline void refuse_index(std::uint32_t index, std::size_t count) {
  throw Error(text("a sparse message has index ", index, " for ", count, " values."));
}

/// `E` as loops know it, such as `Half` for CUDA's `__half`.
template <class E>
using LoopElement = std::conditional_t<std::is_const_v<E>, const canonical_t<E>, canonical_t<E>>;

template <Floating E>
std::span<LoopElement<E>> for_loop(std::span<E> values) {
  return {reinterpret_cast<LoopElement<E>*>(values.data()), values.size()};
}

}  // namespace gradwire::detail
