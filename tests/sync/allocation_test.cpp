// A program of its own, because it replaces operator new.

#include <gradwire/comm/tcp/connection.hpp>

#include "support/allocations.hpp"
#include "support/codecs.hpp"
#include "support/model.hpp"
#include "support/ports.hpp"

TEST_CASE("after the first step, no step allocates") {
  test::on_every_backend(
      [](gw::AnyBackend& world) {
        for (const std::string& spec : test::codecs_of_syncs()) {
          const std::size_t at_start = test::allocations;
          test::Model model({70'000, 5, 3000});
          gw::DataParallel dp(world, model.params, gw::parse_codec(spec), gw::AnyOptimizer(gw::AdamW{}),
                              {.clip_norm = 1, .bucket_bytes = 200'000});
          gw::GradientSync sync(world, model.params, gw::parse_codec(spec));
          CHECK(test::allocations > at_start);
          for (std::size_t step = 0; step < 4; ++step) {
            // Growing gradients make sparse messages grow.
            model.set_gradient(test::normal(model.g.size(), step, 0.2f * static_cast<float>(step)));
            const std::size_t before = test::allocations;
            sync.average();
            dp.step({.samples = step + 1});
            dp.begin();
            dp.ready({0});
            dp.step();
            const std::size_t made = test::allocations - before;
            if (step > 0) CHECK_MESSAGE(made == 0, spec);
          }
        }
      },
      {.sizes = {1, 3}, .built_in_only = true, .over_tcp = false});
}

TEST_CASE("short messages that pile up on a TCP connection allocate nothing") {
  using gw::detail::Socket;
  const Socket listener = Socket::listen(test::loopback(0), "");
  gw::detail::Connection sender(Socket::connect(listener.own_address())), receiver(listener.accept());
  const std::array<std::byte, 64> message{};
  const auto pile_up_to = [&](std::size_t messages) {
    for (std::size_t i = receiver.waiting(0).size() / message.size(); i < messages; ++i)
      sender.post(0, message);
    REQUIRE(sender.flush());
    while (receiver.waiting(0).size() < messages * message.size()) receiver.collect();
  };
  pile_up_to(1);
  const std::size_t before = test::allocations;
  pile_up_to(100);
  CHECK(test::allocations == before);
}
