#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>
#include <span>

#include "gradwire/core/inline.hpp"

namespace gradwire::detail {

GRADWIRE_INLINE constexpr std::size_t ceil_div(std::size_t n, std::size_t unit) {
  return (n + unit - 1) / unit;
}
constexpr std::size_t round_up(std::size_t n, std::size_t unit) { return ceil_div(n, unit) * unit; }

/// The indices from `begin` up to `end`.
struct Range {
  std::size_t begin = 0;
  std::size_t end = 0;

  [[nodiscard]] constexpr std::size_t size() const { return end - begin; }
  [[nodiscard]] constexpr bool empty() const { return begin == end; }

  [[nodiscard]] constexpr Range intersect(Range other) const {
    const std::size_t first = std::max(begin, other.begin);
    return {first, std::max(first, std::min(end, other.end))};
  }

  /// The `index`-th run of `length` indices. Runs past the end are empty.
  [[nodiscard]] constexpr Range chunk(std::size_t index, std::size_t length) const {
    const std::size_t first = std::min(end, begin + index * length);
    return {first, std::min(end, first + length)};
  }

  /// The indices that lie at `offsets` from the first.
  [[nodiscard]] constexpr Range window(Range offsets) const {
    return {std::min(end, begin + offsets.begin), std::min(end, begin + offsets.end)};
  }

  /// The same indices, counted from the first of a range that holds them.
  [[nodiscard]] constexpr Range within(Range outer) const { return {begin - outer.begin, end - outer.begin}; }

  /// Those of `other`'s indices that lie in this range, counted from its first.
  [[nodiscard]] constexpr Range offsets_of(Range other) const {
    const Range part = intersect(other);
    return part.empty() ? Range{} : part.within(*this);
  }

  template <class T>
  [[nodiscard]] constexpr std::span<T> of(std::span<T> all) const {
    return all.subspan(begin, size());
  }
};

/// `count` elements cut into `parts` ranges as equal as cuts at multiples of `unit` allow, the longer first.
struct Partition {
  std::size_t count = 0;
  int parts = 1;
  std::size_t unit = 1;
  /// If set, the ranges are not equal: this lists where each begins, and then the end, in units.
  const std::size_t* cuts = nullptr;

  [[nodiscard]] constexpr Range operator[](int part) const { return {start(part), start(part + 1)}; }
  [[nodiscard]] constexpr std::size_t longest() const {
    std::size_t most = start(1);
    for (int part = 1; cuts != nullptr && part < parts; ++part) most = std::max(most, (*this)[part].size());
    return most;
  }
  /// The same cuts, counted in bytes.
  [[nodiscard]] constexpr Partition times(std::size_t bytes) const {
    return {count * bytes, parts, unit * bytes, cuts};
  }

 private:
  [[nodiscard]] constexpr std::size_t start(int part) const {
    if (cuts != nullptr) return cuts[part] * unit;
    const std::size_t units = ceil_div(count, unit);
    const auto index = static_cast<std::size_t>(part);
    const auto total = static_cast<std::size_t>(parts);
    return std::min(count, (units / total * index + std::min(index, units % total)) * unit);
  }
};

inline bool overlap(std::span<const std::byte> a, std::span<const std::byte> b) {
  const std::less<> before;
  return !a.empty() && !b.empty() && before(a.data(), b.data() + b.size()) &&
         before(b.data(), a.data() + a.size());
}

}  // namespace gradwire::detail
