// Contiguous memory, copied or seen as bytes. It avoids the concepts of `std::ranges`, as algorithms.hpp
// does.

#pragma once

#include <algorithm>
#include <cstddef>
#include <iterator>
#include <span>
#include <type_traits>

namespace gradwire::detail {

/// An array, a span, a string or a vector.
template <class C>
concept Contiguous = requires(C& elements) { std::data(elements) + std::size(elements); };

/// Copies `from` to the start of `to`, at the speed of `memmove`. The `std::ranges::copy` of libstdc++ 12
/// takes constant elements one at a time.
void copy_into(const Contiguous auto& from, Contiguous auto&& to) {
  std::copy_n(std::data(from), std::size(from), std::data(to));
}

/// The bytes of `count` objects. Here and below, they are writable unless the objects are const.
template <class T>
auto bytes_at(T* first, std::size_t count) {
  using Byte = std::conditional_t<std::is_const_v<T>, const std::byte, std::byte>;
  return std::span<Byte>(reinterpret_cast<Byte*>(first), count * sizeof(T));
}

auto object_bytes(auto& object) { return bytes_at(&object, 1); }

auto array_bytes(Contiguous auto& elements) { return bytes_at(std::data(elements), std::size(elements)); }

}  // namespace gradwire::detail
