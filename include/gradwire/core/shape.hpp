#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <limits>
#include <optional>
#include <ranges>
#include <string>
#include <vector>

#include "gradwire/core/integer.hpp"
#include "gradwire/core/text.hpp"

namespace gradwire {

/// The extents of a tensor, outermost first, from integers of any type.
class Shape {
 public:
  Shape() = default;
  Shape(std::initializer_list<Count> extents) : extents_(extents.begin(), extents.end()) {}

  template <std::ranges::input_range R>
    requires std::integral<std::ranges::range_value_t<R>>
  Shape(const R& extents) {
    for (const auto extent : extents) extents_.push_back(Count(extent));
  }

  [[nodiscard]] const std::vector<std::int64_t>& extents() const { return extents_; }
  bool operator==(const Shape&) const = default;

 private:
  std::vector<std::int64_t> extents_;
};

/// A tensor as a matrix of its first extent by all others.
struct MatrixShape {
  std::size_t rows = 0;
  std::size_t columns = 0;
};

namespace detail {

/// The product of the extents, or nothing if one is negative or the product overflows.
inline std::optional<std::size_t> element_count(const Shape& shape) {
  std::size_t count = 1;
  for (const std::int64_t extent : shape.extents()) {
    if (extent < 0 || __builtin_mul_overflow(count, extent, &count)) return std::nullopt;
  }
  return count;
}

GRADWIRE_COLD inline std::string describe(const Shape& shape) {
  std::string list;
  for (const std::int64_t extent : shape.extents()) list += text(list.empty() ? "" : ", ", extent);
  return text("[", list, "]");
}

}  // namespace detail
}  // namespace gradwire
