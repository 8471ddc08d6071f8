// The streams of a job that has a secret.

#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <utility>

#include "gradwire/comm/transport/tcp/tls.hpp"

namespace gradwire::detail {

class EncryptedStream final : public TcpStream {
 public:
  GRADWIRE_COLD EncryptedStream(std::shared_ptr<const TlsContext> context, Socket connected, Side side)
      : TcpStream(std::move(connected)), tls_(std::move(context), socket(), side) {}

  bool flush() override { return tls_.flush(); }
  void write(std::span<const std::byte> head, std::span<const std::byte> body) override {
    tls_.write(head, body);
  }
  std::optional<std::size_t> read(std::span<std::byte> bytes) override { return tls_.read(bytes); }
  [[nodiscard]] bool garbled() const override { return tls_.garbled(); }

 private:
  TlsSession tls_;
};

/// A TLS handshake proves both ends, and all that follows it is in the clear.
class AuthenticatedStream final : public PlainStream {
 public:
  GRADWIRE_COLD AuthenticatedStream(std::shared_ptr<const TlsContext> context, Socket connected, Side side)
      : PlainStream(std::move(connected)), tls_(std::move(context), socket(), side) {}

  bool flush() override { return tls_.flush() && PlainStream::flush(); }

  std::optional<std::size_t> read(std::span<std::byte> bytes) override {
    if (!tls_.shake_hands()) return tls_.has_ended() ? std::nullopt : std::optional<std::size_t>(0);
    const std::size_t fetched_early = past_tls_ ? 0 : tls_.read_undecrypted(bytes);
    past_tls_ = fetched_early == 0;
    return past_tls_ ? PlainStream::read(bytes) : fetched_early;
  }

  [[nodiscard]] bool garbled() const override { return tls_.garbled(); }

 private:
  TlsSession tls_;
  bool past_tls_ = false;
};

GRADWIRE_COLD inline StreamMaker secured_streams(std::string_view secret, bool encrypt) {
  const auto context = std::make_shared<const TlsContext>(secret, encrypt ? "encrypted" : "authenticated");
  return [context, encrypt](Socket socket, Side side) -> std::unique_ptr<TcpStream> {
    if (encrypt) return std::make_unique<EncryptedStream>(context, std::move(socket), side);
    return std::make_unique<AuthenticatedStream>(context, std::move(socket), side);
  };
}

}  // namespace gradwire::detail
