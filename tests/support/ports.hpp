#pragma once

#include <gradwire/comm/transport/tcp/link.hpp>

namespace test {

inline gradwire::detail::Address loopback(int port) {
  return gradwire::detail::Address::v4({127, 0, 0, 1}).with_port(static_cast<std::uint32_t>(port));
}

/// Listens on loopback, at a port of the system's choice.
struct Listener {
  gradwire::detail::Poller poller;
  gradwire::detail::Socket socket = gradwire::detail::Socket::listen(loopback(0), poller);
  int port = static_cast<int>(socket.own_address().port);
};

/// A loopback port on which nobody listens. It is left in TIME_WAIT, so that for a minute the system gives it
/// only to a socket that names it.
inline int free_port() {
  Listener listener;
  const auto caller = gradwire::detail::Socket::connect(loopback(listener.port), listener.poller);
  listener.poller.sleep(std::chrono::seconds(5));
  listener.poller.collect();
  static_cast<void>(listener.socket.accept());
  return listener.port;
}

/// Plain TCP over loopback, where each rank counts as a host of its own.
inline gradwire::detail::MeetingPoint point_at(int port, int rank, int size) {
  return {.host = "127.0.0.1",
          .port = port,
          .rank = rank,
          .size = size,
          .machine = static_cast<std::uint64_t>(rank)};
}

}  // namespace test
