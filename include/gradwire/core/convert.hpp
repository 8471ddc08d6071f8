#pragma once

// Conversions between element types that are known only at run time, in host memory and off the hot path.

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <utility>

#include "gradwire/core/dtype.hpp"

namespace gradwire::detail {

constexpr bool is_floating(DType type) { return type >= DType::f16; }

/// Calls `use` with a value of a floating `type`.
template <class Use>
void with_floating(DType type, const Use& use) {
  switch (type) {
    case DType::f16: return use(Half());
    case DType::bf16: return use(BFloat16());
    case DType::f32: return use(0.0f);
    default: return use(0.0);
  }
}

inline void to_doubles(View from, std::span<double> to) {
  with_floating(from.type(), [&]<class E>(E /*type*/) {
    const std::span<const E> values = from.as<E>();
    for (std::size_t i = 0; i < values.size(); ++i) to[i] = static_cast<double>(values[i]);
  });
}

/// Returns false if a finite value was beyond the range of `to`.
inline bool from_doubles(std::span<const double> from, View to) {
  bool fits = true;
  with_floating(to.type(), [&]<class E>(E /*type*/) {
    const std::span<E> values = to.as<E>();
    for (std::size_t i = 0; i < values.size(); ++i) {
      values[i] = static_cast<E>(static_cast<std::conditional_t<Real<E>, E, float>>(from[i]));
      fits = fits && (is_finite(static_cast<double>(values[i])) || !is_finite(from[i]));
    }
  });
  return fits;
}

/// Returns false if a value was beyond the range of `to`.
inline bool convert_integers(View from, View to) {
  // Whether it is negative, and its low 64 bits.
  const auto read = [](View view, std::size_t index) {
    const std::size_t width = size_of(view.type());
    const std::span<const std::byte> bytes = view.subview(index, 1).bytes();
    const bool negative = view.type() >= DType::i8 && bytes.back() >= std::byte{0x80};
    std::uint64_t bits = negative ? ~std::uint64_t{0} : 0;
    std::memcpy(&bits, bytes.data(), width);
    return std::pair(negative, bits);
  };
  for (std::size_t i = 0; i < from.size(); ++i) {
    const auto value = read(from, i);
    std::memcpy(to.subview(i, 1).bytes().data(), &value.second, size_of(to.type()));
    if (read(to, i) != value) return false;
  }
  return true;
}

}  // namespace gradwire::detail
