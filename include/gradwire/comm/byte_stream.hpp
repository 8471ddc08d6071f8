#pragma once

#include <algorithm>
#include <cstddef>
#include <span>

#include "gradwire/core/buffer.hpp"
#include "gradwire/core/copy.hpp"
#include "gradwire/core/error.hpp"
#include "gradwire/core/function_ref.hpp"

namespace gradwire::detail {

/// Moves many pieces between ranks in a few long messages, since each message may wait for a round trip. The
/// sender calls `write` on the pieces, and each receiver calls `read` on the same pieces in the same order.
class ByteStream {
 public:
  /// `transfer` sends or receives one message, and must outlive the stream.
  ByteStream(std::size_t total_bytes, FunctionRef<void(std::span<std::byte>)> transfer)
      : transfer_(transfer),
        left_(total_bytes),
        room_(allocate_on_host<std::byte>(std::min(total_bytes, longest_message))) {}

  /// Sends a message whenever one is full, and with the last byte of the total.
  void write(std::span<const std::byte> piece) {
    while (!piece.empty()) {
      if (rest_.empty()) start_message();
      const std::span<std::byte> part = take(piece.size());
      copy_into(piece.first(part.size()), part);
      piece = piece.subspan(part.size());
      if (rest_.empty()) transfer_(message_);
    }
  }

  void read(std::span<std::byte> piece) {
    while (!piece.empty()) {
      if (rest_.empty()) transfer_(start_message());
      const std::span<std::byte> part = take(piece.size());
      copy_into(part, piece);
      piece = piece.subspan(part.size());
    }
  }

  /// Throws unless the pieces have added up to the total.
  void finish() const {
    if (left_ > 0 || !rest_.empty()) refuse_length();
  }

 private:
  static constexpr std::size_t longest_message = 4 << 20;

  [[noreturn]] static void refuse_length() {
    throw Error("some state changed its length while it was saved or loaded.");
  }

  std::span<std::byte> start_message() {
    if (left_ == 0) refuse_length();
    rest_ = message_ = room_.span().first(std::min(left_, room_.size()));
    left_ -= message_.size();
    return message_;
  }

  std::span<std::byte> take(std::size_t most) {
    const std::span<std::byte> part = rest_.first(std::min(most, rest_.size()));
    rest_ = rest_.subspan(part.size());
    return part;
  }

  FunctionRef<void(std::span<std::byte>)> transfer_;
  std::size_t left_;  ///< The bytes that belong to no message yet.
  Buffer<std::byte> room_;
  std::span<std::byte> message_;
  std::span<std::byte> rest_;  ///< The part of the message that no piece has taken yet.
};

}  // namespace gradwire::detail
