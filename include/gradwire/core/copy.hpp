#pragma once

#include <algorithm>
#include <ranges>

namespace gradwire::detail {

/// Copies `from` to the start of `to`, at the speed of `memmove`. The `std::ranges::copy` of libstdc++ 12
/// takes constant elements one at a time.
void copy_into(const std::ranges::contiguous_range auto& from, std::ranges::contiguous_range auto&& to) {
  std::copy_n(std::ranges::data(from), std::ranges::size(from), std::ranges::data(to));
}

}  // namespace gradwire::detail
