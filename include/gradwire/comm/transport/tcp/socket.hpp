#pragma once

// TCP sockets that never block, and that a child of `fork` does not inherit.

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include "gradwire/comm/posix/after_fork.hpp"
#include "gradwire/core/error.hpp"

namespace gradwire::detail {

/// An IPv4 or IPv6 address with a port. It travels between ranks as it is.
class Address {
 public:
  /// Those of a name or a number, IPv4 first.
  GRADWIRE_COLD static std::vector<Address> resolve(const std::string& host, int port) {
    addrinfo hints{};
    hints.ai_socktype = SOCK_STREAM;
    addrinfo* first = nullptr;
    if (const int error = getaddrinfo(host.c_str(), text(port).c_str(), &hints, &first); error != 0)
      throw Error(text("cannot find the host ", in_quotes(host), " of rank 0: ", gai_strerror(error), "."));
    const std::unique_ptr<addrinfo, void (*)(addrinfo*)> list(first, freeaddrinfo);
    std::vector<Address> found;
    for (const addrinfo* entry = first; entry != nullptr; entry = entry->ai_next) {
      Address address;
      std::memcpy(&address.storage_, entry->ai_addr, entry->ai_addrlen);
      found.insert(address.family() == AF_INET ? found.begin() : found.end(), address);
    }
    return found;
  }

  [[nodiscard]] int family() const { return storage_.ss_family; }
  [[nodiscard]] socklen_t length() const {
    return family() == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
  }
  sockaddr* raw() { return reinterpret_cast<sockaddr*>(&storage_); }

  // The port has the same place in both families, and stays in network order.
  [[nodiscard]] std::uint16_t port() const { return as<sockaddr_in>().sin_port; }
  [[nodiscard]] Address with_port(std::uint16_t port) const {
    Address other = *this;
    std::memcpy(reinterpret_cast<std::byte*>(&other.storage_) + offsetof(sockaddr_in, sin_port), &port,
                sizeof port);
    return other;
  }

  [[nodiscard]] bool is_loopback() const {
    if (family() == AF_INET) return (as<sockaddr_in>().sin_addr.s_addr & 0xffU) == 127;
    const in6_addr host = as<sockaddr_in6>().sin6_addr;
    return std::memcmp(&host, &in6addr_loopback, sizeof host) == 0;
  }

  /// The same port on every interface.
  [[nodiscard]] Address on_any_interface() const {
    Address any;
    any.storage_.ss_family = storage_.ss_family;
    return any.with_port(port());
  }

 private:
  template <class Form>
  [[nodiscard]] Form as() const {
    Form form{};
    std::memcpy(&form, &storage_, sizeof form);
    return form;
  }

  sockaddr_storage storage_{};
};

class Socket {
 public:
  Socket() = default;
  Socket(Socket&& other) noexcept
      : fd_(std::exchange(other.fd_, -1)), after_fork_(std::move(other.after_fork_)) {}
  Socket& operator=(Socket&& other) noexcept {
    std::swap(fd_, other.fd_);
    std::swap(after_fork_, other.after_fork_);
    return *this;
  }
  ~Socket() {
    after_fork_.reset();
    if (fd_ >= 0) ::close(fd_);
  }

  GRADWIRE_COLD static Socket listen(Address address, std::string_view advice) {
    Socket socket = open(address);
    if (!socket.is_open() || ::bind(socket.fd_, address.raw(), address.length()) != 0 ||
        ::listen(socket.fd_, SOMAXCONN) != 0)
      refuse("listen for the other ranks", advice);
    return socket;
  }

  /// Closed if nobody has answered within a second.
  GRADWIRE_COLD static Socket connect(Address address) {
    Socket socket = open(address);
    if (::connect(socket.fd_, address.raw(), address.length()) != 0 && errno != EINPROGRESS) return {};
    pollfd wish{socket.fd_, POLLOUT, 0};
    if (::poll(&wish, 1, 1000) != 1 || wish.revents != POLLOUT) return {};
    // Asked often enough for a local port on which nobody listens, TCP connects a socket to itself.
    if (socket.own_address().port() == address.port()) return {};
    return socket;
  }

  /// Closed if nobody is waiting.
  GRADWIRE_COLD [[nodiscard]] Socket accept() const {
    Socket socket(::accept4(fd_, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
    if (!socket.is_open() && (errno == EMFILE || errno == ENFILE)) refuse("accept a rank", file_advice);
    return socket;
  }

  [[nodiscard]] bool is_open() const { return fd_ >= 0; }
  [[nodiscard]] Address own_address() const { return address_by(::getsockname); }
  [[nodiscard]] Address peer_address() const { return address_by(::getpeername); }

  // These return the bytes that moved, or nothing once the connection has ended.

  [[nodiscard]] std::optional<std::size_t> write(std::span<const std::byte> bytes) const {
    return moved(::send(fd_, bytes.data(), bytes.size(), MSG_NOSIGNAL));
  }
  [[nodiscard]] std::optional<std::size_t> read(std::span<std::byte> bytes) const {
    return moved(::recv(fd_, bytes.data(), bytes.size(), 0));
  }

 private:
  static constexpr std::string_view file_advice =
      " Each rank needs a socket for every other; raise ulimit -n.";

  explicit Socket(int fd) : fd_(fd) {
    if (!is_open()) return;
    after_fork_ = disconnect_after_fork(fd_);
    turn_on(IPPROTO_TCP, TCP_NODELAY);
  }

  /// Closed for a family that this host has turned off.
  static Socket open(const Address& address) {
    Socket socket(::socket(address.family(), SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
    if (!socket.is_open() && errno != EAFNOSUPPORT)
      refuse("open a socket", errno == EMFILE ? file_advice : "");
    // Also on a socket that connects to itself, whose remains would otherwise keep rank 0 from its port.
    if (socket.is_open()) socket.turn_on(SOL_SOCKET, SO_REUSEADDR);
    return socket;
  }

  [[noreturn]] static void refuse(std::string_view attempt, std::string_view advice) {
    throw Error(text("cannot ", attempt, ": ", std::generic_category().message(errno), ".", advice));
  }

  static std::optional<std::size_t> moved(ssize_t result) {
    if (result > 0) return static_cast<std::size_t>(result);
    if (result < 0 && (errno == EAGAIN || errno == EINTR)) return 0;
    return std::nullopt;
  }

  void turn_on(int level, int option) const {
    const int on = 1;
    ::setsockopt(fd_, level, option, &on, sizeof on);
  }

  Address address_by(int (*ask)(int, sockaddr*, socklen_t*)) const {
    Address address;
    socklen_t length = sizeof address;
    ask(fd_, address.raw(), &length);
    return address;
  }

  int fd_ = -1;
  std::unique_ptr<AfterFork> after_fork_;
};

}  // namespace gradwire::detail
