#pragma once

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <memory>
#include <string>
#include <vector>

#include "gradwire/core/error.hpp"

namespace gradwire::detail {

/// An address in the system's own form.
struct SocketAddress {
  sockaddr_storage storage{};
  socklen_t length = sizeof storage;

  sockaddr* raw() { return reinterpret_cast<sockaddr*>(&storage); }
};

/// An IPv6 address with a port, or an IPv4 one as ::ffff:a.b.c.d. It travels between ranks as it is, and any
/// bytes are a valid one.
struct Address {
  std::array<std::uint8_t, 16> ip{};
  std::uint32_t scope = 0;  ///< The interface of a link-local address.
  std::uint32_t port = 0;

  bool operator==(const Address&) const = default;

  static Address v4(std::array<std::uint8_t, 4> bytes) {
    return {{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, bytes[0], bytes[1], bytes[2], bytes[3]}};
  }

  static Address of(const sockaddr* raw) {
    if (raw->sa_family == AF_INET) {
      sockaddr_in four{};
      std::memcpy(&four, raw, sizeof four);
      Address address = v4({}).with_port(ntohs(four.sin_port));
      std::memcpy(&address.ip[12], &four.sin_addr, sizeof four.sin_addr);
      return address;
    }
    sockaddr_in6 six{};
    std::memcpy(&six, raw, sizeof six);
    Address address{{}, six.sin6_scope_id, ntohs(six.sin6_port)};
    std::memcpy(address.ip.data(), &six.sin6_addr, address.ip.size());
    return address;
  }

  [[nodiscard]] SocketAddress for_system() const {
    SocketAddress address;
    const auto fill = [&](const auto& form) {
      std::memcpy(&address.storage, &form, address.length = sizeof form);
    };
    const std::uint16_t network_port = htons(static_cast<std::uint16_t>(port));
    sockaddr_in four{AF_INET, network_port, {}, {}};
    sockaddr_in6 six{AF_INET6, network_port, 0, {}, scope};
    std::memcpy(&four.sin_addr, &ip[12], sizeof four.sin_addr);
    std::memcpy(&six.sin6_addr, ip.data(), ip.size());
    is_v4() ? fill(four) : fill(six);
    return address;
  }

  [[nodiscard]] Address with_port(std::uint32_t other) const { return {ip, scope, other}; }
  [[nodiscard]] bool is_v4() const { return std::equal(ip.begin(), ip.begin() + 12, v4({}).ip.begin()); }
  /// Whether it stands for every interface.
  [[nodiscard]] bool is_any() const { return ip == Address().ip || ip == v4({}).ip; }

  [[nodiscard]] bool is_loopback() const {
    return is_v4() ? ip[12] == 127 : std::memcmp(ip.data(), &in6addr_loopback, ip.size()) == 0;
  }

  /// Without the port.
  GRADWIRE_COLD [[nodiscard]] std::string describe() const {
    std::array<char, INET6_ADDRSTRLEN> words{};
    inet_ntop(is_v4() ? AF_INET : AF_INET6, &ip[is_v4() ? 12 : 0], words.data(), words.size());
    return words.data();
  }
};

struct Resolution {
  std::vector<Address> addresses;  ///< IPv4 first.
  std::string obstacle;            ///< Why there are none.
};

GRADWIRE_COLD inline Resolution resolve(const std::string& host, int port) {
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* first = nullptr;
  if (const int error = getaddrinfo(host.c_str(), text(port).c_str(), &hints, &first); error != 0)
    return {{}, gai_strerror(error)};
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> list(first, freeaddrinfo);
  Resolution found;
  for (const addrinfo* entry = first; entry != nullptr; entry = entry->ai_next)
    found.addresses.push_back(Address::of(entry->ai_addr));
  std::ranges::stable_partition(found.addresses, &Address::is_v4);
  return found;
}

/// Those of this host's interfaces that another host might reach, IPv4 first.
GRADWIRE_COLD inline std::vector<Address> interface_addresses() {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) return {};
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> list(first, freeifaddrs);
  std::vector<Address> found;
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    const int family = entry->ifa_addr != nullptr ? entry->ifa_addr->sa_family : AF_UNSPEC;
    if ((family != AF_INET && family != AF_INET6) || (entry->ifa_flags & IFF_RUNNING) == 0) continue;
    const Address address = Address::of(entry->ifa_addr);
    if (!address.is_loopback() && address.scope == 0) found.push_back(address);
  }
  std::ranges::stable_partition(found, &Address::is_v4);
  return found;
}

}  // namespace gradwire::detail
