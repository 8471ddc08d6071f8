#pragma once

#include <cstddef>
#include <span>
#include <utility>
#include <vector>

#include "gradwire/core/buffer.hpp"

namespace gradwire::detail {

/// Temporary memory on loan until the end of its scope.
template <Element T>
class Lease {
 public:
  /// For so long, the `top` of the lender's stack is `raised`.
  Lease(std::span<T> memory, std::size_t& top, std::size_t raised)
      : memory_(memory), top_(top), before_(std::exchange(top, raised)) {}
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;
  ~Lease() { top_ = before_; }

  [[nodiscard]] std::span<T> span() const { return memory_; }

 private:
  std::span<T> memory_;
  std::size_t& top_;
  std::size_t before_;
};

/// A stack of buffers that only grow, so that a step which repeats the one before allocates nothing.
class ScratchPool {
 public:
  ScratchPool() = default;
  /// A copy starts empty: each sync has its own device, and they share no memory.
  ScratchPool(const ScratchPool& /*other*/) {}
  // NOLINTNEXTLINE(cert-oop54-cpp,bugprone-unhandled-self-assignment): it changes nothing
  ScratchPool& operator=(const ScratchPool& /*other*/) { return *this; }
  ~ScratchPool() = default;

  template <Element T, class D>
  Lease<T> lease(const D& device, std::size_t count) {
    if (depth_ == buffers_.size() || buffers_[depth_].size() < count * sizeof(T))
      grow(device, count * sizeof(T));
    return {elements_in<T>(buffers_[depth_].span()).first(count), depth_, depth_ + 1};
  }

 private:
  template <class D>
  GRADWIRE_COLD void grow(const D& device, std::size_t bytes) {
    Buffer<std::byte>& buffer = depth_ < buffers_.size() ? buffers_[depth_] : buffers_.emplace_back();
    buffer = {};  // Frees the old memory first.
    if (bytes > 0) buffer = device.template allocate<std::byte>(bytes);
  }

  std::vector<Buffer<std::byte>> buffers_;
  std::size_t depth_ = 0;
};

}  // namespace gradwire::detail
