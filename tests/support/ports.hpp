#pragma once

#include <arpa/inet.h>

#include <gradwire/comm/transport/tcp/launch.hpp>

namespace test {

inline gradwire::detail::Address loopback(int port) {
  return gradwire::detail::Address::resolve("127.0.0.1", port).front();
}

inline int port_of(const gradwire::detail::Socket& listener) { return ntohs(listener.own_address().port()); }

/// A loopback port on which nobody listened a moment ago.
inline int free_port() { return port_of(gradwire::detail::Socket::listen(loopback(0), "")); }

}  // namespace test
