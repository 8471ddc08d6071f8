#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

#include "gradwire/comm/link.hpp"
#include "gradwire/core/buffer.hpp"
#include "gradwire/core/range.hpp"

namespace gradwire::detail {

/// A queue of short messages from one rank to another, in memory that both see, though perhaps at different
/// addresses. Both know each message's length.
class Mailbox {
 public:
  static constexpr std::size_t storage_bytes = 4 * short_message_bytes;

  /// In bytes since the start. Each rank writes to a cache line of its own.
  struct Counters {
    alignas(cache_line) std::atomic<std::uint64_t> posted = 0;
    alignas(cache_line) std::atomic<std::uint64_t> taken = 0;
    alignas(cache_line) std::uint64_t taken_as_last_seen = 0;  ///< By the sender, which seldom needs to look.
  };
  static_assert(std::atomic<std::uint64_t>::is_always_lock_free, "processes cannot share a lock's address");

  Mailbox(Counters& counters, std::byte* storage) : counters_(&counters), storage_(storage) {}

  // For the sender.

  [[nodiscard]] bool has_room(std::size_t bytes) const {
    const std::uint64_t end = place(posted(), bytes).end;
    if (end - counters_->taken_as_last_seen > storage_bytes) counters_->taken_as_last_seen = taken();
    return end - counters_->taken_as_last_seen <= storage_bytes;
  }

  [[nodiscard]] bool drained() const { return posted() == taken(); }

  void post(std::span<const std::byte> message) const {
    const Range at = place(posted(), message.size());
    std::memcpy(storage_ + at.begin % storage_bytes, message.data(), message.size());
    counters_->posted.store(at.end, std::memory_order_release);
  }

  // For the receiver.

  [[nodiscard]] bool has_mail() const { return !drained(); }

  /// The oldest message. It is for reading only.
  [[nodiscard]] std::span<std::byte> front(std::size_t bytes) const {
    return {storage_ + place(taken(), bytes).begin % storage_bytes, bytes};
  }

  void pop(std::size_t bytes) const {
    counters_->taken.store(place(taken(), bytes).end, std::memory_order_release);
  }

 private:
  [[nodiscard]] std::uint64_t posted() const { return counters_->posted.load(std::memory_order_acquire); }
  [[nodiscard]] std::uint64_t taken() const { return counters_->taken.load(std::memory_order_acquire); }

  /// A message takes whole cache lines, and skips the end of the storage if it would wrap there.
  static Range place(std::uint64_t after, std::size_t bytes) {
    const bool wraps = after % storage_bytes + bytes > storage_bytes;
    const std::size_t begin = wraps ? round_up(after, storage_bytes) : after;
    return {begin, begin + round_up(bytes, cache_line)};
  }

  Counters* counters_;
  std::byte* storage_;
};

}  // namespace gradwire::detail
