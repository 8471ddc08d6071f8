#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <ranges>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>

#include "gradwire/core/copy.hpp"
#include "gradwire/core/error.hpp"

namespace gradwire::detail {

template <class T>
concept Plain = std::is_trivially_copyable_v<T> && !std::ranges::view<T> && !std::is_pointer_v<T>;

/// Values of varying number and length, as one message between ranks. They are taken in the order of `put`.
class Packet {
 public:
  Packet() = default;
  explicit Packet(std::string bytes) : bytes_(std::move(bytes)) {}

  template <Plain T>
  void put(const T& value) {
    bytes_.append(reinterpret_cast<const char*>(&value), sizeof value);
  }

  template <Contiguous R>
  void put_all(const R& values) {
    const auto bytes = array_bytes(values);
    put(std::uint64_t{bytes.size()});
    bytes_.append(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  }

  template <Plain T>
  T take() {
    T value{};
    std::memcpy(static_cast<void*>(&value), next(sizeof value).data(), sizeof value);
    return value;
  }

  /// `R` is a string or a vector.
  template <Contiguous R = std::string>
  R take_all() {
    R values;
    take_all(values);
    return values;
  }

  template <Contiguous R>
  void take_all(R& values) {
    const std::span<const std::byte> bytes = take_bytes();
    values.resize(bytes.size() / sizeof values[0]);
    if (!values.empty())
      std::memcpy(static_cast<void*>(values.data()), bytes.data(), values.size() * sizeof values[0]);
  }

  /// What `take_all` would copy. It lasts until the packet changes.
  std::span<const std::byte> take_bytes() {
    const std::string_view bytes = next(take<std::uint64_t>());
    return array_bytes(bytes);
  }

  /// Makes room for what `take_bytes` will return, and gives it to the caller to fill.
  std::span<std::byte> put_room(std::size_t count) {
    put(std::uint64_t{count});
    bytes_.append(count, '\0');
    return array_bytes(bytes_).last(count);
  }

  /// Starts anew with these bytes, in the memory that it has.
  void assign(std::span<const std::byte> bytes) {
    bytes_.assign(reinterpret_cast<const char*>(bytes.data()), bytes.size());
    taken_ = 0;
  }

  [[nodiscard]] bool exhausted() const { return taken_ == bytes_.size(); }
  [[nodiscard]] std::string& bytes() { return bytes_; }

 private:
  std::string_view next(std::size_t count) {
    if (count > bytes_.size() - taken_) throw Error("a message between ranks ends early.");
    return std::string_view(bytes_).substr(std::exchange(taken_, taken_ + count), count);
  }

  std::string bytes_;
  std::size_t taken_ = 0;
};

}  // namespace gradwire::detail
