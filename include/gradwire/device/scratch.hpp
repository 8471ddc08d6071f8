#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "gradwire/core/buffer.hpp"

namespace gradwire::detail {

/// Temporary memory on loan until the end of its scope.
template <Element T>
class Lease {
 public:
  Lease(std::span<T> memory, std::size_t& depth) : memory_(memory), depth_(depth) { ++depth_; }
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;
  ~Lease() { --depth_; }

  [[nodiscard]] std::span<T> span() const { return memory_; }

 private:
  std::span<T> memory_;
  std::size_t& depth_;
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
    if (depth_ == buffers_.size()) buffers_.emplace_back();
    Buffer<std::byte>& buffer = buffers_[depth_];
    if (buffer.size() < count * sizeof(T)) {
      buffer = {};  // Frees the old memory first.
      buffer = device.template allocate<std::byte>(count * sizeof(T));
    }
    return {elements_in<T>(buffer.span()).first(count), depth_};
  }

  /// The place for a library's handle, which has scratch memory of its own and so is not shared either.
  std::shared_ptr<void>& handle() { return handle_; }

 private:
  std::shared_ptr<void> handle_;
  std::vector<Buffer<std::byte>> buffers_;
  std::size_t depth_ = 0;
};

}  // namespace gradwire::detail
