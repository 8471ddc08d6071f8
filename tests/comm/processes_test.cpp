// A job's processes are stopped and continued, and they fork. Under MPI that is in programs/mpi_job_test.py.

#include <gradwire/comm/ring.hpp>
#include <gradwire/comm/threads.hpp>

#include "support/ports.hpp"
#include "support/processes.hpp"
#include "support/worlds.hpp"

using std::chrono::milliseconds;
using test::check_error;

namespace {

gw::AnyBackend join(int port, int rank, double seconds) {
  return gw::AnyBackend(gw::detail::tcp_world(test::point_at(port, rank, 2),
                                              gw::detail::WaitPolicy({.timeout = gw::Seconds(seconds)})));
}

/// Rank 0 of two, whose peer never answers. Each of its polls blocks for a while.
struct SlowTransport {
  int polls = 0;

  [[nodiscard]] static int rank() { return 0; }
  [[nodiscard]] static int size() { return 2; }
  void transfer(int /*channel*/, std::span<const gw::Send> /*sends*/,
                std::span<const gw::Receive> /*receives*/, gw::Deadline& deadline) {
    const auto start = std::chrono::steady_clock::now();
    while (std::chrono::steady_clock::now() - start < milliseconds(5)) deadline.wait_for(1);
    for (;; deadline.wait_for(1), ++polls) std::this_thread::sleep_for(milliseconds(100));
  }
};

}  // namespace

TEST_CASE("on every backend, a job that is stopped for longer than its deadline goes on") {
  const auto job = [] {
    test::on_every_backend(
        [](gw::AnyBackend& world) {
          world.barrier();
          if (world.rank() == 1) test::stop_process();
          world.barrier();
        },
        {.sizes = {3}, .options = {.timeout = gw::Seconds(0.7)}});
  };
  CHECK(test::stops_survived(milliseconds(750), job) >= 4);
}

TEST_CASE("so does one that is stopped again and again while its ranks meet over TCP") {
  const int port = test::free_port();
  const auto job = [&] {
    gw::run_threads(2, [&](gw::Threads& threads) {
      for (int stop = 0; stop < 2 && threads.rank() == 1; ++stop) test::stop_process();
      join(port, threads.rank(), 0.8).barrier();
    });
  };
  CHECK(test::stops_survived(milliseconds(850), job) == 2);
}

TEST_CASE("a stuck rank times out although the waiter seldom runs") {
  SlowTransport transport;
  gw::Ring ring{transport, {.timeout = gw::Seconds(0.4), .log = [](std::string_view /*half is gone*/) {}}};
  check_error<gw::Timeout>([&] { ring.barrier(); }, {"rank 0 waited in barrier for rank 1"});
  CHECK(transport.polls < 8);
}

TEST_CASE("over TCP, a rank's death is news at once although its forked child lives") {
  const int port = test::free_port();
  std::array<int, 2> lifeline{};
  REQUIRE(pipe(lifeline.data()) == 0);
  const pid_t peer = test::start_process([&] {
    close(lifeline[1]);
    gw::AnyBackend world = join(port, 1, 20);
    test::start_process([&] {
      char nothing = 0;
      _exit(static_cast<int>(read(lifeline[0], &nothing, 1)));
    });
    world.barrier();
    static_cast<void>(std::raise(SIGKILL));
  });
  gw::AnyBackend world = join(port, 0, 5);
  world.barrier();
  CHECK_FALSE(test::succeeds(peer));
  CHECK_THROWS_AS(world.barrier(), gw::PeerFailure);
  for (const int end : lifeline) close(end);
}

TEST_CASE("over TCP, a forked child that uses or destroys its copies leaves the job alone") {
  const int port = test::free_port();
  const auto rank = [&](int number) {
    std::optional<gw::AnyBackend> world = join(port, number, 5);
    std::optional<gw::Ring> ring(std::in_place, *world);
    const bool child_ended = test::succeeds(test::start_process([&] {
      try {
        ring->all_reduce(test::Floats(1, 100));
      } catch (const gw::Error&) {
        ring.reset();
        world.reset();
        return;
      }
      throw std::logic_error("a child took part in a collective");
    }));
    std::array sum{1.F};
    ring->all_reduce(sum);
    world->barrier();
    if (!child_ended || sum[0] != 2) throw std::logic_error("the child has disturbed the job");
  };
  const pid_t peer = test::start_process([&] { rank(1); });
  CHECK_NOTHROW(rank(0));
  CHECK(test::succeeds(peer));
}
