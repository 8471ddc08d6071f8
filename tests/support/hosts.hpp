#pragma once

#include <gradwire/comm/threads.hpp>
#include <gradwire/comm/transport/tcp/link.hpp>

#include "support/ports.hpp"
#include "support/worlds.hpp"

namespace test {

/// Runs `body` on a rank for each of `hosts`. Those with the same number share memory, and the rest meet over
/// loopback.
inline void on_machines(const std::vector<int>& hosts, const Body& body) {
  const int port = free_port();
  gw::run_threads(hosts.size(), [&](gw::Threads& threads) {
    gw::detail::MeetingPoint point = point_at(port, threads.rank(), threads.size());
    point.machine = static_cast<std::uint64_t>(hosts[rank_of(threads)]);
    gw::AnyBackend world(gw::detail::tcp_world(point, gw::detail::WaitPolicy({.timeout = gw::Seconds(60)})));
    run_labelled(body, world, "Hosts");
  });
}

}  // namespace test
