#pragma once

#include <cstddef>
#include <limits>
#include <memory>
#include <new>
#include <span>
#include <utility>

#include "gradwire/core/dtype.hpp"

namespace gradwire {

/// Owned, contiguous elements. The device or backend that allocates them also says how they are freed.
template <Element T>
class Buffer {
 public:
  using value_type = T;

  Buffer() = default;
  Buffer(std::shared_ptr<std::byte> memory, std::size_t size) : memory_(std::move(memory)), size_(size) {}
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  Buffer(Buffer&& other) noexcept : memory_(std::move(other.memory_)), size_(std::exchange(other.size_, 0)) {}
  Buffer& operator=(Buffer&& other) noexcept {
    memory_ = std::move(other.memory_);
    size_ = std::exchange(other.size_, 0);
    return *this;
  }
  ~Buffer() = default;

  [[nodiscard]] T* data() const { return reinterpret_cast<T*>(memory_.get()); }
  [[nodiscard]] std::size_t size() const { return size_; }
  [[nodiscard]] bool empty() const { return size_ == 0; }
  [[nodiscard]] T* begin() const { return data(); }
  [[nodiscard]] T* end() const { return data() + size_; }
  [[nodiscard]] std::span<T> span() const { return {data(), size_}; }
  T& operator[](std::size_t index) const { return data()[index]; }

 private:
  std::shared_ptr<std::byte> memory_;
  std::size_t size_ = 0;
};

namespace detail {

inline constexpr std::size_t cache_line = 64;

GRADWIRE_COLD inline std::size_t checked_bytes(std::size_t count, std::size_t element_size) {
  if (count > std::numeric_limits<std::size_t>::max() / 2 / element_size) {
    throw InvalidArgument(text("cannot allocate ", count, " elements of ", element_size, " bytes."));
  }
  return count * element_size;
}

GRADWIRE_COLD inline std::shared_ptr<std::byte> allocate_lines(std::size_t bytes) {
  auto* memory = static_cast<std::byte*>(::operator new(bytes, std::align_val_t{cache_line}));
  return {memory, [](std::byte* lines) { ::operator delete(lines, std::align_val_t{cache_line}); }};
}

/// Host memory that starts on a cache line. It is not initialized, so pages that stay unused cost nothing.
template <Element T>
Buffer<T> allocate_on_host(std::size_t count) {
  return {allocate_lines(checked_bytes(count, sizeof(T))), count};
}

}  // namespace detail
}  // namespace gradwire
