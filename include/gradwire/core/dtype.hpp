#pragma once

#include <array>
#include <bit>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <ranges>
#include <span>
#include <string_view>
#include <type_traits>

#include "gradwire/core/copy.hpp"
#include "gradwire/core/error.hpp"
#include "gradwire/core/half.hpp"

namespace gradwire {

static_assert(std::endian::native == std::endian::little, "gradwire's messages are little-endian");

enum class DType : std::uint8_t { u8, u16, u32, u64, i8, i16, i32, i64, f16, bf16, f32, f64 };

namespace detail {

/// The number that an element type stands for. A door specializes this for its own 16-bit floats.
template <class T>
struct Canonical {
  using type = T;
};
template <>
struct Canonical<std::byte> {
  using type = std::uint8_t;
};
template <class T>
using canonical_t = typename Canonical<std::remove_const_t<T>>::type;

template <class T>
concept Integer = std::integral<T> && !std::same_as<T, bool> && sizeof(T) <= 8;
template <class T>
concept Float16 = std::same_as<T, Half> || std::same_as<T, BFloat16>;
template <class T>
concept Floating = Real<canonical_t<T>> || Float16<canonical_t<T>>;

}  // namespace detail

/// What collectives and buffers hold: float, double, a 16-bit float, an integer or std::byte.
template <class T>
concept Element = detail::Floating<T> || detail::Integer<detail::canonical_t<T>>;

/// A span, vector or array of elements.
template <class R>
concept Elements =
    std::ranges::contiguous_range<R> && std::ranges::sized_range<R> && Element<std::ranges::range_value_t<R>>;

template <class R>
concept WritableElements = Elements<R> && std::ranges::output_range<R, std::ranges::range_value_t<R>>;

namespace detail {

template <Element E>
consteval DType dtype_of() {
  using T = canonical_t<E>;
  if constexpr (std::integral<T>) {
    return static_cast<DType>(std::countr_zero(sizeof(T)) + (std::is_signed_v<T> ? 4 : 0));
  } else if constexpr (Real<T>) {
    return sizeof(T) == 4 ? DType::f32 : DType::f64;
  } else {
    return std::same_as<T, Half> ? DType::f16 : DType::bf16;
  }
}

/// Inside `size_of`, g++ would build this table anew at each call.
inline constexpr std::array<std::size_t, 12> dtype_sizes{1, 2, 4, 8, 1, 2, 4, 8, 2, 2, 4, 8};

constexpr std::size_t size_of(DType type) { return dtype_sizes.at(static_cast<std::size_t>(type)); }

constexpr std::string_view name_of(DType type) {
  constexpr std::array<std::string_view, 12> names{"uint8", "uint16", "uint32", "uint64", "int8",  "int16",
                                                   "int32", "int64",  "fp16",   "bf16",   "float", "double"};
  return names.at(static_cast<std::size_t>(type));
}

/// Bytes seen as the elements that they hold.
template <class T, class Byte>
  requires std::same_as<std::remove_const_t<Byte>, std::byte>
std::span<T> elements_in(std::span<Byte> bytes) {
  return {reinterpret_cast<T*>(bytes.data()), bytes.size() / sizeof(T)};
}

}  // namespace detail

/// Borrowed elements whose type is known at run time. They may live on any device.
class View {
 public:
  View() = default;

  template <WritableElements R>
    requires std::ranges::borrowed_range<R>
  View(R&& elements)
      : bytes_(detail::bytes_at(std::ranges::data(elements), std::ranges::size(elements))),
        type_(detail::dtype_of<std::ranges::range_value_t<R>>()) {}

  /// `bytes` start on a multiple of the type's size.
  View(std::span<std::byte> bytes, DType type) : bytes_(bytes), type_(type) {}

  [[nodiscard]] DType type() const { return type_; }
  [[nodiscard]] std::size_t size() const { return bytes_.size() / detail::size_of(type_); }
  [[nodiscard]] bool empty() const { return bytes_.empty(); }
  [[nodiscard]] std::span<std::byte> bytes() const { return bytes_; }

  [[nodiscard]] View subview(std::size_t offset, std::size_t count) const {
    View part = *this;
    part.bytes_ = bytes_.subspan(offset * detail::size_of(type_), count * detail::size_of(type_));
    return part;
  }

  template <Element T>
  [[nodiscard]] bool holds() const {
    return type_ == detail::dtype_of<T>();
  }

  template <Element T>
  [[nodiscard]] std::span<T> as() const {
    if (!holds<T>()) refuse_as(detail::dtype_of<T>());
    return detail::elements_in<T>(bytes_);
  }

 private:
  GRADWIRE_COLD [[noreturn]] void refuse_as(DType wanted) const {
    throw InvalidArgument(detail::text("a view of ", detail::name_of(type_), " cannot be read as ",
                                       detail::name_of(wanted), "."));
  }

  std::span<std::byte> bytes_;
  DType type_ = DType::f32;
};

}  // namespace gradwire
