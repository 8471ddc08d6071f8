#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "gradwire/comm/transport/tcp/socket.hpp"
#include "gradwire/core/copy.hpp"

namespace gradwire::detail {

/// The bytes of one connection, in the clear or under TLS. No call waits.
class TcpStream {
 public:
  static constexpr std::size_t longest_head = 64, longest_body = 256 << 10;

  explicit TcpStream(Socket socket) : socket_(std::move(socket)) {}
  TcpStream(const TcpStream&) = delete;
  TcpStream& operator=(const TcpStream&) = delete;
  virtual ~TcpStream() = default;

  /// Returns whether the system has all that was written, so that `write` may be called.
  virtual bool flush() = 0;
  /// Takes both whole, and copies what the system does not take at once.
  virtual void write(std::span<const std::byte> head, std::span<const std::byte> body) = 0;
  /// Returns how many of `bytes` it has filled, or nothing once the stream has ended.
  virtual std::optional<std::size_t> read(std::span<std::byte> bytes) = 0;
  /// Whether it has ended because the other end lacks the secret, or speaks another protocol.
  [[nodiscard]] virtual bool garbled() const { return false; }

  [[nodiscard]] const Socket& socket() const { return socket_; }

 private:
  Socket socket_;
};

enum class Side : bool { dialer, listener };

using StreamMaker = std::function<std::unique_ptr<TcpStream>(Socket, Side)>;

class PlainStream : public TcpStream {
 public:
  explicit PlainStream(Socket socket) : TcpStream(std::move(socket)) {
    unsent_.reserve(longest_head + longest_body);
  }

  static std::unique_ptr<TcpStream> make(Socket socket, Side /*side*/) {
    return std::make_unique<PlainStream>(std::move(socket));
  }

  bool flush() override {
    while (sent_ < unsent_.size() && socket().readiness().writable)
      sent_ += socket().write(std::span(unsent_).subspan(sent_));
    return sent_ == unsent_.size();
  }

  void write(std::span<const std::byte> head, std::span<const std::byte> body) override {
    std::size_t taken = socket().write(head, body);
    unsent_.clear();
    sent_ = 0;
    for (const std::span<const std::byte> part : {head, body}) {
      const std::span<const std::byte> rest = part.subspan(std::min(taken, part.size()));
      unsent_.insert(unsent_.end(), rest.begin(), rest.end());
      taken -= part.size() - rest.size();
    }
  }

  /// Long data goes straight to its place. The same system call fetches what follows it.
  std::optional<std::size_t> read(std::span<std::byte> bytes) override {
    if (unread_.empty()) {
      const std::optional<std::size_t> got = socket().read(bytes, read_ahead_);
      if (!got || *got <= bytes.size()) return got;
      unread_ = std::span(read_ahead_).first(*got - bytes.size());
      return bytes.size();
    }
    const std::size_t count = std::min(bytes.size(), unread_.size());
    copy_into(unread_.first(count), bytes);
    unread_ = unread_.subspan(count);
    return count;
  }

 private:
  std::vector<std::byte> unsent_;
  std::size_t sent_ = 0;
  std::array<std::byte, 2048> read_ahead_{};
  std::span<const std::byte> unread_;
};

}  // namespace gradwire::detail
