#pragma once

// TCP sockets that never block, and that a child of `fork` does not inherit.

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <system_error>
#include <utility>

#include "gradwire/comm/posix/after_fork.hpp"
#include "gradwire/comm/transport/tcp/address.hpp"
#include "gradwire/comm/transport/tcp/poller.hpp"
#include "gradwire/core/function_ref.hpp"

namespace gradwire::detail {

class Socket {
 public:
  Socket() = default;

  /// Takes over a descriptor that does not block. `poller` must outlive the socket.
  GRADWIRE_COLD Socket(int descriptor, Poller& poller) : Socket() {
    fd_ = descriptor;
    poller_ = &poller;
    after_fork_ = disconnect_after_fork(fd_);
    set(IPPROTO_TCP, TCP_NODELAY, 1);
    keep_alive(Seconds(30));  // So a rank that vanishes while its job meets soon loses its place.
    poller.watch(fd_);
  }

  Socket(Socket&& other) noexcept { *this = std::move(other); }
  Socket& operator=(Socket&& other) noexcept {
    std::swap(fd_, other.fd_);
    std::swap(poller_, other.poller_);
    std::swap(after_fork_, other.after_fork_);
    return *this;
  }
  ~Socket() {
    after_fork_.reset();
    if (fd_ >= 0) ::close(fd_);
  }

  // These two return a closed socket if they fail at once, and `errno` says why.

  /// The address :: stands for every interface, with IPv4 and IPv6.
  GRADWIRE_COLD static Socket listen(const Address& address, Poller& poller) {
    Socket socket = open(address, poller, [](int descriptor, SocketAddress at) {
      const int no = 0;
      ::setsockopt(descriptor, IPPROTO_IPV6, IPV6_V6ONLY, &no, sizeof no);
      return ::bind(descriptor, at.raw(), at.length) == 0 && ::listen(descriptor, SOMAXCONN) == 0;
    });
    if (socket.is_open() || errno != EAFNOSUPPORT || address.ip != Address().ip) return socket;
    return listen(Address::v4({}).with_port(address.port), poller);
  }

  /// See `connect_error`.
  GRADWIRE_COLD static Socket connect(const Address& address, Poller& poller) {
    return open(address, poller, [](int descriptor, SocketAddress to) {
      return ::connect(descriptor, to.raw(), to.length) == 0 || errno == EINPROGRESS;
    });
  }

  /// 0 once it is connected, EINPROGRESS until then, or why it never will be.
  GRADWIRE_COLD [[nodiscard]] int connect_error() const {
    if (!readiness().writable) return EINPROGRESS;
    if (const int error = get<int>(SOL_SOCKET, SO_ERROR); error != 0) return error;
    // Asked often enough for a local port on which nobody listens, TCP connects a socket to itself.
    return own_address() == peer_address() ? ECONNREFUSED : 0;
  }

  /// Closed if nobody is waiting, and `errno` says why.
  GRADWIRE_COLD [[nodiscard]] Socket accept() const {
    errno = EAGAIN;
    const int descriptor =
        readiness().readable ? ::accept4(fd_, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC) : -1;
    if (descriptor >= 0) return {descriptor, *poller_};
    if (errno == EAGAIN) readiness().readable = false;
    return {};
  }

  [[noreturn]] static void refuse_more(int error) {
    throw Error(text("cannot open a socket: ", std::generic_category().message(error),
                     ". Each rank needs one for every other; raise ulimit -n."));
  }

  [[nodiscard]] bool is_open() const { return fd_ >= 0; }
  [[nodiscard]] Poller::Readiness& readiness() const { return (*poller_)[fd_]; }
  [[nodiscard]] Address own_address() const { return address_by(::getsockname); }
  [[nodiscard]] Address peer_address() const { return address_by(::getpeername); }

  /// Returns how much of the two the system has taken. After an error that is nothing, and `read` soon ends.
  [[nodiscard]] std::size_t write(std::span<const std::byte> head,
                                  std::span<const std::byte> body = {}) const {
    if (!readiness().writable) return 0;
    std::array parts{part(head), part(body)};
    msghdr message{};
    message.msg_iov = parts.data();
    message.msg_iovlen = parts.size();
    const ssize_t sent = ::sendmsg(fd_, &message, MSG_NOSIGNAL);
    if (sent < 0) readiness().writable = errno == EINTR;
    if (sent < 0) readiness().broken = errno != EINTR && errno != EAGAIN;
    return static_cast<std::size_t>(std::max<ssize_t>(sent, 0));
  }

  /// Fills `bytes` and then `more`. Returns how much has come, or nothing once the connection has ended.
  [[nodiscard]] std::optional<std::size_t> read(std::span<std::byte> bytes,
                                                std::span<std::byte> more = {}) const {
    if (!readiness().readable) return 0;
    std::array parts{part(bytes), part(more)};
    msghdr message{};
    message.msg_iov = parts.data();
    message.msg_iovlen = parts.size();
    const ssize_t got = ::recvmsg(fd_, &message, 0);
    if (got > 0) return static_cast<std::size_t>(got);
    if (got == 0 || (errno != EAGAIN && errno != EINTR)) return std::nullopt;
    readiness().readable = errno == EINTR;
    return 0;
  }

  void end_writing() const { ::shutdown(fd_, SHUT_WR); }

  /// Probes keep a NAT's entry for an idle connection. They give it up only after `timeout` without an
  /// answer.
  GRADWIRE_COLD void keep_alive(Seconds timeout) const {
    constexpr int interval = 15, most_probes = 127;
    set(SOL_SOCKET, SO_KEEPALIVE, 1);
    set(IPPROTO_TCP, TCP_KEEPIDLE, interval);
    set(IPPROTO_TCP, TCP_KEEPINTVL, interval);
    set(IPPROTO_TCP, TCP_KEEPCNT,
        static_cast<int>(std::min(timeout.count() / interval + 1, 1.0 * most_probes)));
  }

  /// The system takes no more while so many bytes wait for the congestion window.
  void limit_unsent(int bytes) const { set(IPPROTO_TCP, TCP_NOTSENT_LOWAT, bytes); }

  /// The shortest that the system has measured, so neither a busy process nor a delayed acknowledgement
  /// lengthens it.
  [[nodiscard]] Seconds round_trip() const {
    constexpr std::size_t tcpi_min_rtt = 37;  // The C library's `tcp_info` ends before that word.
    return Seconds(1e-6 * get<std::array<std::uint32_t, tcpi_min_rtt + 1>>(IPPROTO_TCP, TCP_INFO).back());
  }

  /// Whether it has a congestion window beyond the initial one, which Linux takes back while it is idle. BBR
  /// keeps its own.
  [[nodiscard]] bool has_window_to_lose() const {
    constexpr unsigned initial_packets = 10;
    const auto algorithm = get<std::array<char, 16>>(IPPROTO_TCP, TCP_CONGESTION);
    return std::string_view(algorithm.data(), 3) != "bbr" &&
           get<tcp_info>(IPPROTO_TCP, TCP_INFO).tcpi_snd_cwnd > initial_packets;
  }

  /// Sends the few bytes that `write_some` writes so that the congestion window stays as it is. Linux shrinks
  /// the window of a sender that has little to send, unless that sender is waiting for room. So the bytes are
  /// held back until a poll has found no room.
  void send_holding_window(FunctionRef<void()> write_some) const {
    const int usual_limit = get<int>(IPPROTO_TCP, TCP_NOTSENT_LOWAT);
    set(IPPROTO_TCP, TCP_CORK, 1);
    write_some();
    limit_unsent(1);
    pollfd wish{fd_, POLLOUT, 0};
    ::poll(&wish, 1, 0);
    set(IPPROTO_TCP, TCP_CORK, 0);
    limit_unsent(usual_limit);
  }

 private:
  static Socket open(const Address& address, Poller& poller, bool (*start)(int, SocketAddress)) {
    const int descriptor =
        ::socket(address.is_v4() ? AF_INET : AF_INET6, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (descriptor < 0 && (errno == EMFILE || errno == ENFILE)) refuse_more(errno);
    if (descriptor < 0) return {};
    // Also on a socket that connects to itself, whose remains would otherwise keep rank 0 from its port.
    const int yes = 1;
    ::setsockopt(descriptor, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes);
    if (start(descriptor, address.for_system())) return {descriptor, poller};
    const int error = errno;
    ::close(descriptor);
    errno = error;
    return {};
  }

  static iovec part(std::span<const std::byte> bytes) {
    return {const_cast<std::byte*>(bytes.data()), bytes.size()};
  }

  void set(int level, int option, int value) const { ::setsockopt(fd_, level, option, &value, sizeof value); }

  template <class Value>
  [[nodiscard]] Value get(int level, int option) const {
    Value value{};
    socklen_t length = sizeof value;
    ::getsockopt(fd_, level, option, &value, &length);
    return value;
  }

  Address address_by(int (*ask)(int, sockaddr*, socklen_t*)) const {
    SocketAddress address;
    ask(fd_, address.raw(), &address.length);
    return Address::of(address.raw());
  }

  int fd_ = -1;
  Poller* poller_ = nullptr;
  std::unique_ptr<AfterFork> after_fork_;
};

}  // namespace gradwire::detail
