// How ranks find each other without MPI. What they do afterwards is in the conformance suite.

#include <cstdlib>
#include <gradwire/comm/threads.hpp>
#include <map>

#include "support/checks.hpp"
#include "support/ports.hpp"

using gw::detail::MeetingPoint;
using gw::detail::Socket;
using test::check_error;

namespace {

gw::AnyBackend join(const MeetingPoint& point, double seconds = 20) {
  return gw::AnyBackend(
      gw::detail::tcp_world(point, gw::detail::WaitPolicy({.timeout = gw::Seconds(seconds)})));
}

// NOLINTBEGIN(concurrency-mt-unsafe): no other thread runs
MeetingPoint point_under(const std::map<const char*, const char*>& environment) {
  for (const auto& [name, value] : environment) setenv(name, value, 1);
  const std::shared_ptr<void> restore(nullptr, [&](void* /*nothing*/) {
    for (const auto& variable : environment) unsetenv(variable.first);
  });
  return gw::detail::meeting_point();
}
// NOLINTEND(concurrency-mt-unsafe)

MeetingPoint under_torchrun(const char* name, const char* value) {
  return point_under({{"TORCHELASTIC_RUN_ID", "run"},
                      {"RANK", "2"},
                      {"WORLD_SIZE", "4"},
                      {"MASTER_ADDR", " node1\n"},
                      {name, value}});
}

}  // namespace

TEST_CASE("the launcher's environment says where ranks meet") {
  CHECK(point_under({}).size == 1);
  const MeetingPoint torchrun = under_torchrun("MASTER_PORT", "29500");
  CHECK((torchrun.host == "node1" && torchrun.port == 29501 && torchrun.rank == 2 && torchrun.size == 4));
  CHECK(under_torchrun("GRADWIRE_PORT", "1234").port == 1234);
  CHECK(under_torchrun("LOCAL_WORLD_SIZE", "2").other_hosts);
  CHECK_FALSE(under_torchrun("LOCAL_WORLD_SIZE", "4").other_hosts);
  check_error<gw::InvalidArgument>([] { under_torchrun("GRADWIRE_PORT", "http"); },
                                   {"GRADWIRE_PORT is \"http\""});

  const MeetingPoint plain =
      point_under({{"RANK", "1"}, {"WORLD_SIZE", "2"}, {"MASTER_ADDR", "a"}, {"MASTER_PORT", "29500"}});
  CHECK((plain.host == "a" && plain.port == 29501 && plain.rank == 1 && plain.size == 2));
  check_error<gw::InvalidArgument>(
      [] {
        point_under({{"RANK", "1"}, {"WORLD_SIZE", "2"}});
      },
      {"MASTER_ADDR"});

  const auto under_srun = [](const char* step) {
    return point_under({{"SLURM_STEP_NUM_TASKS", "8"},
                        {"SLURM_PROCID", "5"},
                        {"SLURM_JOB_ID", "77"},
                        {"SLURM_STEP_ID", step},
                        {"SLURM_STEP_NODELIST", "gpu[03-04]"}});
  };
  const MeetingPoint srun = under_srun("0");
  CHECK((srun.host == "gpu03" && srun.rank == 5 && srun.size == 8));
  CHECK(srun.port != under_srun("1").port);
  check_error<gw::InvalidArgument>(
      [] {
        point_under({{"MPI_LOCALNRANKS", "2"}, {"PMI_SIZE", "2"}});
      },
      {"MASTER_ADDR", "from an Mpi"});
}

TEST_CASE("the first host of a Slurm list") {
  using gw::detail::first_host;
  CHECK(first_host("a-1,b") == "a-1");
  CHECK(first_host("gpu[03-05,9]-ib,login") == "gpu03-ib");
  CHECK(first_host("r[1,2]n[07]") == "r1n07");
  CHECK(first_host("n[4") == "n4");
}

TEST_CASE("a rank that never comes to the meeting is named") {
  const int port = test::free_port();
  check_error<gw::Timeout>(
      [&] {
        join({"127.0.0.1", port, "", 0, 2}, 0.1);
      },
      {"rank 0 waited in the meeting", "for rank 1"});
  check_error<gw::Timeout>(
      [&] {
        join({"127.0.0.1", port, "", 1, 2}, 0.1);
      },
      {"\"127.0.0.1\", port", "for rank 0"});
}

TEST_CASE("a port that is taken is an error that says what to do") {
  const Socket holder = Socket::listen(test::loopback(0), "");
  check_error(
      [&] {
        join({"127.0.0.1", test::port_of(holder), "", 0, 2});
      },
      {"cannot listen", "GRADWIRE_PORT"});
}

TEST_CASE("a silent caller and a rank of another job do not disturb the meeting") {
  const int port = test::free_port();
  gw::run_threads(2, [&](gw::Threads& threads) {
    Socket silent;
    if (threads.rank() == 1) {
      check_error<gw::PeerFailure>([&] { join({"127.0.0.1", port, "other", 1, 2}); }, {"another job"});
      silent = Socket::connect(test::loopback(port));
      CHECK(silent.is_open());
    }
    std::array sum{1};
    join({"127.0.0.1", port, "job", threads.rank(), 2}).all_reduce(sum);
    CHECK(sum[0] == 2);
  });
}

TEST_CASE("ranks that were given different sizes all get an error") {
  const int port = test::free_port();
  gw::run_threads(2, [&](gw::Threads& threads) {
    check_error(
        [&] {
          join({"127.0.0.1", port, "", threads.rank(), 2 + threads.rank()});
        },
        {threads.rank() == 0 ? "says it is rank 1 of 3" : "rank 0 hung up"});
  });
}

TEST_CASE("a wait for the GPU ends when a peer has died, but not when one has finished") {
  const int port = test::free_port();
  gw::run_threads(3, [&](gw::Threads& threads) {
    const auto run = [&] {
      const gw::AnyBackend world = join({"127.0.0.1", port, "", threads.rank(), 3});
      if (world.rank() == 2) throw std::runtime_error("dying");
      gw::detail::Channel& channel = world.channel();
      if (world.rank() == 0) channel.run("step", [&] { channel.wait_while([] { return true; }); });
    };
    if (threads.rank() == 1) return run();
    check_error<std::exception>(run, {threads.rank() == 0 ? "rank 2 has already ended" : "dying"});
  });
}
