#include <cstdlib>
#include <ctime>
#include <gradwire/comm/launcher.hpp>
#include <gradwire/comm/threads.hpp>

#include "support/checks.hpp"

using test::check_error;

namespace {

// NOLINTBEGIN(concurrency-mt-unsafe): no other thread runs while these change
class Variable {
 public:
  Variable(const char* name, const char* value) : name_(name) { setenv(name, value, 1); }
  Variable(const Variable&) = delete;
  Variable& operator=(const Variable&) = delete;
  ~Variable() { unsetenv(name_); }

 private:
  const char* name_;
};
// NOLINTEND(concurrency-mt-unsafe)

}  // namespace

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

TEST_CASE("a launcher inside Slurm is found before Slurm") {
  const auto found = [] { return gw::find_launcher().value_or(gw::Launcher{"none"}); };
  const Variable tasks("SLURM_STEP_NUM_TASKS", "8"), task("SLURM_PROCID", "5");
  CHECK((found().name == "srun" && found().rank == 5 && found().size == 8));
  const Variable size("OMPI_COMM_WORLD_SIZE", "3"), rank("OMPI_COMM_WORLD_RANK", "2");
  CHECK((found().name == "Open MPI's mpiexec" && found().rank == 2 && found().size == 3));
}
