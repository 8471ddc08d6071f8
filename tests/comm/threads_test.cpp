#include <atomic>
#include <ctime>
#include <future>
#include <gradwire/comm/threads.hpp>

#include "support/checks.hpp"
#include "support/processes.hpp"

using test::check_error;
using test::Variable;

TEST_CASE("run_threads rethrows the first cause, not its echoes") {
  for (int round = 0; round < 20; ++round) {
    check_error<std::logic_error>(
        [] {
          gw::run_threads(4, [](gw::Threads& world) {
            if (world.rank() == 2) throw std::logic_error("no such layer");
            check_error<gw::PeerFailure>([&] { world.barrier(); }, {"rank 2 threw: no such layer"});
            world.barrier();
          });
        },
        {"no such layer"});
  }
}

TEST_CASE("run_threads refuses a bad number of ranks") {
  for (const int ranks : {0, -1, 100'000}) {
    check_error<gw::InvalidArgument>([&] { gw::run_threads(ranks, [](gw::Threads&) {}); },
                                     {std::to_string(ranks) + " ranks"});
  }
}

TEST_CASE("short messages do not wait for their receiver, or get in the way of collectives") {
  gw::run_threads(2, [](gw::Threads& world) {
    std::array value{world.rank()};
    world.send(value, 1 - world.rank());
    world.barrier();
    world.recv(value, 1 - world.rank());
    CHECK(value[0] == 1 - world.rank());
  });
}

TEST_CASE("waiting ranks sleep") {
  const std::clock_t before = std::clock();
  gw::run_threads(8, [](gw::Threads& world) {
    if (world.rank() == 0) std::this_thread::sleep_for(std::chrono::seconds(1));
    world.barrier();
  });
  // Processor time, not wall time: ranks that spun would take a whole second on every core.
  CHECK(static_cast<double>(std::clock() - before) / CLOCKS_PER_SEC < 0.6);
}

TEST_CASE("the deadline is the option, else GRADWIRE_TIMEOUT_S, else ten minutes") {
  using gw::detail::timeout_of;
  for (const auto& [typed, seconds] : {std::pair{"", 600.0}, {" 2.5\r\n", 2.5}, {"1e3", 1000.0}}) {
    const Variable variable("GRADWIRE_TIMEOUT_S", typed);
    CHECK(timeout_of({}).count() == seconds);
    CHECK(timeout_of({.timeout = std::chrono::milliseconds(250)}).count() == 0.25);
  }
  for (const std::string typed : {"soon", "0", "-1", "5s", "1,5"}) {
    const Variable variable("GRADWIRE_TIMEOUT_S", typed.c_str());
    check_error<gw::InvalidArgument>([] { timeout_of({}); }, {"GRADWIRE_TIMEOUT_S is \"" + typed + "\""});
  }
  check_error<gw::InvalidArgument>([] { timeout_of({.timeout = gw::Seconds(-1)}); }, {"timeout is -1"});
}

TEST_CASE("a call that would mix with another thread's is refused, and the world goes on") {
  std::atomic<bool> waiting = false, refused = false;
  const auto rank = [&](gw::Threads& world) {
    gw::AnyBackend other = world.split(0);
    const std::future<void> second = std::async(std::launch::async, [&] {
      if (world.rank() == 1) return;
      test::wait_until([&] { return waiting.load(); });
      check_error<gw::InvalidArgument>([&] { world.barrier(); }, {"barrier", "another thread"});
      // Two new channels would get one id, and so each other's messages.
      check_error<gw::InvalidArgument>([&] { static_cast<void>(other.split(0)); },
                                       {"split", "another thread"});
      refused = true;
    });
    if (world.rank() == 1) test::wait_until([&] { return refused.load(); });
    world.split(0).barrier();
    other.barrier();
  };
  gw::run_threads(2, rank, {.timeout = gw::Seconds(2), .log = [&](std::string_view /*half is gone*/) {
                              waiting = true;
                            }});
  CHECK(refused);
}
