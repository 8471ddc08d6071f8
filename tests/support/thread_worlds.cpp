#include <gradwire/comm/ring.hpp>
#include <gradwire/comm/threads.hpp>
#include <gradwire/tcp.hpp>
#include <latch>
#include <memory>

#include "support/ports.hpp"
#include "support/strict_transport.hpp"
#include "support/worlds.hpp"

namespace {

/// Under TLS. The last two ranks only dial out, so that rank 0 relays for them.
gw::AnyBackend join_over_tcp(const gw::Threads& threads, int port, int ranks_per_host,
                             const gw::BackendOptions& options) {
  static const gw::detail::StreamMaker tls = gw::detail::secured_streams("the secret of the tests", true);
  gw::detail::MeetingPoint point = test::point_at(port, threads.rank(), threads.size());
  point.make_stream = tls;
  point.machine = static_cast<std::uint64_t>(threads.rank() / ranks_per_host);
  point.listens = threads.rank() < threads.size() - 2;
  return gw::AnyBackend(gw::detail::tcp_world(point, gw::detail::WaitPolicy(options)));
}

/// Returns a backend once every rank has made its own or failed to. A test's fault would otherwise reach a
/// slow rank in the constructor, where the test does not expect it.
template <class Make>
auto made_by_all(std::latch& ranks, const Make& make) {
  const auto arrive = [](std::latch* latch) { latch->arrive_and_wait(); };
  const std::unique_ptr<std::latch, decltype(arrive)> at_return(&ranks, arrive);
  return make();
}

}  // namespace

/// With RANKS_PER_TCP_HOST set, every test runs on TCP, and on nothing else.
void test::on_every_backend(const Body& body, const Worlds& worlds) {
  const std::optional<int> ranks_per_host = gw::detail::count_in("RANKS_PER_TCP_HOST");
  for (const int size : worlds.sizes) {
    const auto launch = [&](const std::function<void(gw::Threads&, std::latch&)>& rank) {
      std::latch ranks(size);
      try {
        gw::run_threads(
            size, [&](gw::Threads& world) { rank(world, ranks); }, worlds.options);
      } catch (const Quit&) {  // NOLINT(bugprone-empty-catch): see Quit
      }
    };
    if (worlds.over_tcp || ranks_per_host) {
      const int port = free_port();
      launch([&](gw::Threads& world, std::latch& ranks) {
        gw::AnyBackend tcp = made_by_all(
            ranks, [&] { return join_over_tcp(world, port, ranks_per_host.value_or(1), worlds.options); });
        run_labelled(body, tcp, "TCP");
      });
    }
    if (ranks_per_host) continue;
    launch([&](gw::Threads& world, std::latch& /*ranks*/) { run_labelled(body, world, "Threads"); });
    launch([&](gw::Threads& world, std::latch& ranks) {
      auto ring = made_by_all(ranks, [&] { return gw::Ring{world}; });
      run_labelled(body, ring, "Ring over Threads");
    });
    if (worlds.built_in_only) continue;
    StrictTransport::Network network;
    launch([&](gw::Threads& world, std::latch& ranks) {
      StrictTransport transport(network, world.rank(), world.size());
      auto ring = made_by_all(ranks, [&] { return gw::Ring{transport, worlds.options}; });
      run_labelled(body, ring, "Ring over a user's transport");
    });
  }
}
