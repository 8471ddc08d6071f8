#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

#include "gradwire/comm/link.hpp"
#include "gradwire/core/buffer.hpp"

namespace gradwire::detail {

/// A queue of messages from one thread to another. A short message is copied in, so its sender can go on.
/// A long one is lent: the receiver reads the sender's memory, and the sender waits until it has.
class Mailbox {
 public:
  static constexpr std::size_t slot_count = 16;
  static constexpr std::size_t slot_bytes = short_message_bytes;
  static constexpr std::size_t storage_bytes = slot_count * slot_bytes;

  static constexpr bool is_lent(std::size_t bytes) { return bytes > slot_bytes; }

  void use_storage(std::span<std::byte> storage) { storage_ = storage.data(); }

  // For the sender.

  [[nodiscard]] bool has_room() const { return unread() < slot_count; }
  [[nodiscard]] bool drained() const { return unread() == 0; }

  void post(std::span<const std::byte> message) {
    const std::uint64_t number = posted_.load(std::memory_order_relaxed);
    if (is_lent(message.size())) {
      const std::byte* address = message.data();
      std::memcpy(slot(number), &address, sizeof address);
    } else {
      std::memcpy(slot(number), message.data(), message.size());
    }
    posted_.store(number + 1, std::memory_order_release);
  }

  // For the receiver.

  [[nodiscard]] bool has_mail() const {
    return posted_.load(std::memory_order_acquire) != taken_.load(std::memory_order_relaxed);
  }

  /// The oldest message, which is `bytes` long. It is for reading only.
  [[nodiscard]] std::span<std::byte> front(std::size_t bytes) const {
    std::byte* const first = slot(taken_.load(std::memory_order_relaxed));
    std::byte* address = first;
    if (is_lent(bytes)) std::memcpy(&address, first, sizeof(std::byte*));
    return {address, bytes};
  }

  void pop() { taken_.store(taken_.load(std::memory_order_relaxed) + 1, std::memory_order_release); }

 private:
  [[nodiscard]] std::uint64_t unread() const {
    return posted_.load(std::memory_order_relaxed) - taken_.load(std::memory_order_acquire);
  }
  [[nodiscard]] std::byte* slot(std::uint64_t number) const {
    return storage_ + number % slot_count * slot_bytes;
  }

  alignas(cache_line) std::atomic<std::uint64_t> posted_ = 0;
  std::byte* storage_ = nullptr;
  alignas(cache_line) std::atomic<std::uint64_t> taken_ = 0;
};

}  // namespace gradwire::detail
