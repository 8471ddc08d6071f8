#pragma once

// Checks a pointer, a count and a type from C, and makes a `View` of them.

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <tuple>

#include "gradwire/c/errors.hpp"
#include "gradwire/core/dtype.hpp"

namespace gradwire::detail::c {

static_assert(GRADWIRE_U8 + static_cast<int>(DType::f16) == GRADWIRE_F16 &&
              GRADWIRE_U8 + static_cast<int>(DType::f64) == GRADWIRE_F64);

inline DType dtype_from(const Entry& call, gradwire_type type) {
  call.require_among(type, GRADWIRE_U8, GRADWIRE_F64, "type of elements");
  return static_cast<DType>(type - GRADWIRE_U8);
}

inline DType dtype_from(const Entry& call, gradwire_type type, DType usual) {
  return type == GRADWIRE_DEFAULT_TYPE ? usual : dtype_from(call, type);
}

/// `parts` times `count` elements. Whoever passes constant memory only reads the view.
inline View view_from(const Entry& call, std::string_view what, const void* first, std::size_t count,
                      DType type, int parts = 1) {
  const std::size_t part_bytes = size_of(type) * static_cast<std::size_t>(parts);
  if (count > PTRDIFF_MAX / part_bytes)
    call.refuse(text("got ", count, " elements for ", what, ", which no memory can hold."));
  if (first == nullptr && count > 0) call.refuse(text("got a null pointer for ", what, "."));
  if (reinterpret_cast<std::uintptr_t>(first) % size_of(type) != 0)
    call.refuse(text("got an address for ", what, " that is not aligned for ", name_of(type), "."));
  return {{static_cast<std::byte*>(const_cast<void*>(first)), count * part_bytes}, type};
}

/// Calls `use` with a span of each view's elements. All views have one type.
template <class Use, std::same_as<View>... Others>
void with_elements(const Use& use, View first, Others... others) {
  const auto use_if = [&]<Element E>(E /*type*/) {
    if (first.holds<E>()) use(first.as<E>(), others.template as<E>()...);
  };
  std::apply([&](auto... types) { (use_if(types), ...); },
             std::tuple<std::uint8_t, std::uint16_t, std::uint32_t, std::uint64_t, std::int8_t, std::int16_t,
                        std::int32_t, std::int64_t, Half, BFloat16, float, double>());
}

}  // namespace gradwire::detail::c
