#include <gradwire/comm/ring.hpp>
#include <gradwire/comm/threads.hpp>

#include "support/ports.hpp"
#include "support/strict_transport.hpp"
#include "support/worlds.hpp"

void test::on_every_backend(const Body& body, const Worlds& worlds) {
  for (const int size : worlds.sizes) {
    const auto launch = [&](const std::function<void(gw::Threads&)>& rank) {
      try {
        gw::run_threads(size, rank, worlds.options);
      } catch (const Quit&) {  // NOLINT(bugprone-empty-catch): see Quit
      }
    };
    launch([&](gw::Threads& world) { run_labelled(body, world, "Threads"); });
    launch([&](gw::Threads& world) {
      gw::Ring ring{world};
      run_labelled(body, ring, "Ring over Threads");
    });
    if (worlds.over_tcp) {
      const int port = free_port();
      launch([&](gw::Threads& world) {
        gw::AnyBackend tcp(gw::detail::tcp_world({"127.0.0.1", port, "", world.rank(), size},
                                                 gw::detail::WaitPolicy(worlds.options)));
        run_labelled(body, tcp, "TCP");
      });
    }
    if (worlds.built_in_only) continue;
    StrictTransport::Network network;
    launch([&](gw::Threads& world) {
      StrictTransport transport(network, world.rank(), world.size());
      gw::Ring ring{transport, worlds.options};
      run_labelled(body, ring, "Ring over a user's transport");
    });
  }
}
