// TLS 1.3 with a pre-shared key, from OpenSSL. The key proves both ends, and a fresh Diffie-Hellman exchange
// keeps recorded traffic private even if the secret leaks later.

#pragma once

#include <openssl/err.h>
#include <openssl/hmac.h>
#include <openssl/ssl.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <utility>

#include "gradwire/comm/transport/tcp/stream.hpp"
#include "gradwire/core/copy.hpp"

namespace gradwire::detail {

template <auto Free>
struct FreeWith {
  void operator()(auto* object) const { Free(object); }
};

GRADWIRE_COLD inline void check_openssl(bool succeeded, std::string_view attempt) {
  if (succeeded) return;
  std::array<char, 256> cause{};
  ERR_error_string_n(ERR_get_error(), cause.data(), cause.size());
  ERR_clear_error();
  throw Error(text("OpenSSL cannot ", attempt, ": ", cause.data(), "."));
}

using Key = std::array<unsigned char, 32>;

/// Keys for different purposes say nothing of each other, or of the secret.
GRADWIRE_COLD inline Key derive_key(std::string_view secret, std::string_view purpose) {
  Key key{};
  check_openssl(HMAC(EVP_sha256(), secret.data(), static_cast<int>(secret.size()),
                     reinterpret_cast<const unsigned char*>(purpose.data()), purpose.size(), key.data(),
                     nullptr) != nullptr,
                "derive a key");
  return key;
}

/// What all connections of a rank share.
class TlsContext {
 public:
  /// Ends that differ in `purpose` do not accept each other.
  GRADWIRE_COLD TlsContext(std::string_view secret, std::string_view purpose)
      : key_(derive_key(secret, purpose)), context_(SSL_CTX_new(TLS_method())) {
    SSL_CTX* const context = context_.get();
    check_openssl(context != nullptr && SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) == 1 &&
                      SSL_CTX_set_ciphersuites(context, "TLS_AES_128_GCM_SHA256") == 1 &&
                      SSL_CTX_set1_groups_list(context, "X25519") == 1 &&
                      SSL_CTX_set_num_tickets(context, 0) == 1 && SSL_CTX_set_app_data(context, &key_) == 1,
                  "set up TLS 1.3");
    SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
    SSL_CTX_clear_options(context, SSL_OP_ALLOW_NO_DHE_KEX | SSL_OP_ENABLE_MIDDLEBOX_COMPAT);
    SSL_CTX_set_psk_use_session_callback(context, offer_key);
    SSL_CTX_set_psk_find_session_callback(context, find_key);
  }

  TlsContext(const TlsContext&) = delete;
  TlsContext& operator=(const TlsContext&) = delete;
  ~TlsContext() { OPENSSL_cleanse(key_.data(), key_.size()); }

  [[nodiscard]] SSL_CTX* get() const { return context_.get(); }

 private:
  static constexpr std::string_view identity = "gradwire";

  /// Null if it fails.
  static SSL_SESSION* session_for(SSL* ssl) {
    constexpr std::array<unsigned char, 2> aes_128_gcm_sha256{0x13, 0x01};
    const Key& key = *static_cast<const Key*>(SSL_CTX_get_app_data(SSL_get_SSL_CTX(ssl)));
    std::unique_ptr<SSL_SESSION, FreeWith<SSL_SESSION_free>> session(SSL_SESSION_new());
    const bool made =
        session && SSL_SESSION_set1_master_key(session.get(), key.data(), key.size()) == 1 &&
        SSL_SESSION_set_cipher(session.get(), SSL_CIPHER_find(ssl, aes_128_gcm_sha256.data())) == 1 &&
        SSL_SESSION_set_protocol_version(session.get(), TLS1_3_VERSION) == 1;
    return made ? session.release() : nullptr;
  }

  static int offer_key(SSL* ssl, const EVP_MD* /*digest*/, const unsigned char** name, std::size_t* length,
                       SSL_SESSION** session) {
    *name = reinterpret_cast<const unsigned char*>(identity.data());
    *length = identity.size();
    *session = session_for(ssl);
    return *session != nullptr ? 1 : 0;
  }

  static int find_key(SSL* ssl, const unsigned char* /*name*/, std::size_t /*length*/,
                      SSL_SESSION** session) {
    *session = session_for(ssl);
    return *session != nullptr ? 1 : 0;
  }

  Key key_;
  std::unique_ptr<SSL_CTX, FreeWith<SSL_CTX_free>> context_;
};

/// TLS on one socket, with the calls of a `TcpStream`. OpenSSL works on a pair of buffers and never on the
/// socket. So many records share a system call, and a broken connection raises no SIGPIPE.
class TlsSession {
 public:
  /// One key of AES-GCM may protect 2^24.5 records (RFC 8446, section 5.5), and a write makes up to 17.
  static constexpr std::uint64_t usual_writes_per_key = 1 << 19;

  GRADWIRE_COLD TlsSession(std::shared_ptr<const TlsContext> context, const Socket& socket, Side side,
                           std::uint64_t writes_per_key = usual_writes_per_key)
      : socket_(&socket),
        context_(std::move(context)),
        ssl_(SSL_new(context_->get())),
        writes_per_key_(writes_per_key) {
    BIO *inner = nullptr, *outer = nullptr;
    check_openssl(ssl_ && BIO_new_bio_pair(&inner, buffer_bytes, &outer, buffer_bytes) == 1,
                  "open a connection");
    network_.reset(outer);
    SSL_set_bio(ssl_.get(), inner, inner);
    // No certificate is trusted, so a listener that offers one in place of the key is refused.
    if (side == Side::dialer) SSL_set_verify(ssl_.get(), SSL_VERIFY_PEER, nullptr);
    side == Side::dialer ? SSL_set_connect_state(ssl_.get()) : SSL_set_accept_state(ssl_.get());
  }

  /// Takes the handshake as far as it goes, and returns whether it is done.
  bool shake_hands() {
    while (!proven_ && !garbled_ && (!starved_ || fetch())) {
      ERR_clear_error();
      unsent_ = true;
      if (!succeeded(SSL_do_handshake(ssl_.get()))) continue;
      proven_ = SSL_session_reused(ssl_.get()) == 1;
      garbled_ = !proven_;
    }
    return proven_;
  }

  bool flush() {
    const bool ready = shake_hands();
    while (unsent_ && socket_->readiness().writable) {
      char* first = nullptr;
      const int length = BIO_nread0(network_.get(), &first);
      unsent_ = length > 0;
      const std::size_t sent = unsent_ ? socket_->write(std::as_bytes(span_of(first, length))) : 0;
      if (sent > 0) BIO_nread(network_.get(), &first, static_cast<int>(sent));
    }
    return ready && !unsent_ && !garbled_;
  }

  void write(std::span<const std::byte> head, std::span<const std::byte> body) {
    if (++writes_ % writes_per_key_ == 0) succeeded(SSL_key_update(ssl_.get(), SSL_KEY_UPDATE_NOT_REQUESTED));
    // The head shares a record with the start of the body, which is all of a short one.
    std::array<std::byte, TcpStream::longest_head + 1024> joined;
    const std::span<const std::byte> start = body.first(std::min(body.size(), joined.size() - head.size()));
    copy_into(head, joined);
    copy_into(start, std::span(joined).subspan(head.size()));
    encrypt(std::span(joined).first(head.size() + start.size()));
    encrypt(body.subspan(start.size()));
    flush();
  }

  std::optional<std::size_t> read(std::span<std::byte> bytes) {
    while (shake_hands() && !garbled_ && (!starved_ || fetch())) {
      std::size_t got = 0;
      ERR_clear_error();
      if (succeeded(SSL_read_ex(ssl_.get(), bytes.data(), bytes.size(), &got))) return got;
    }
    return has_ended() ? std::nullopt : std::optional<std::size_t>(0);
  }

  /// Gives what has come behind the handshake as it is, and returns how much that was.
  std::size_t read_undecrypted(std::span<std::byte> bytes) {
    std::size_t got = 0;
    BIO_read_ex(SSL_get_rbio(ssl_.get()), bytes.data(), bytes.size(), &got);
    return got;
  }

  [[nodiscard]] bool garbled() const { return garbled_; }
  [[nodiscard]] bool has_ended() const { return ended_ || garbled_; }

 private:
  /// It holds the records of any one write.
  static constexpr std::size_t buffer_bytes = TcpStream::longest_head + TcpStream::longest_body + 1024;

  static std::span<char> span_of(char* first, int length) {
    return {first, static_cast<std::size_t>(length)};
  }

  /// Returns whether the socket had something for OpenSSL.
  bool fetch() {
    if (ended_ || !socket_->readiness().readable) return false;
    char* first = nullptr;
    const int room = BIO_nwrite0(network_.get(), &first);
    const std::optional<std::size_t> got = socket_->read(std::as_writable_bytes(span_of(first, room)));
    ended_ = !got;
    starved_ = got.value_or(0) == 0;
    if (!starved_) BIO_nwrite(network_.get(), &first, static_cast<int>(*got));
    return !starved_;
  }

  void encrypt(std::span<const std::byte> bytes) {
    if (bytes.empty()) return;
    std::size_t written = 0;
    unsent_ = true;
    succeeded(SSL_write_ex(ssl_.get(), bytes.data(), bytes.size(), &written));
  }

  bool succeeded(int result) {
    if (result == 1) return true;
    starved_ = SSL_get_error(ssl_.get(), result) == SSL_ERROR_WANT_READ;
    garbled_ = garbled_ || !starved_;
    if (garbled_) ERR_clear_error();
    return false;
  }

  const Socket* socket_;
  std::shared_ptr<const TlsContext> context_;
  std::unique_ptr<SSL, FreeWith<SSL_free>> ssl_;
  std::unique_ptr<BIO, FreeWith<BIO_free>> network_;
  std::uint64_t writes_per_key_, writes_ = 0;
  bool proven_ = false, ended_ = false, garbled_ = false;
  bool starved_ = false;  ///< OpenSSL has used all that came from the socket.
  bool unsent_ = false;   ///< It may have records for the socket.
};

}  // namespace gradwire::detail
