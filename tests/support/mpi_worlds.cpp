// Runs under mpiexec -n 7. A smaller world takes the first ranks, while the others wait.

#define DOCTEST_CONFIG_IMPLEMENT
#include <gradwire/comm/ring.hpp>
#include <gradwire/mpi.hpp>
#include <iostream>
#include <map>
#include <sstream>
#include <thread>

#include "support/worlds.hpp"

namespace {

constexpr int processes = 7;

/// MPI_Barrier would spin, and take the cores from the ranks at work.
void wait_for_all(MPI_Comm ranks = MPI_COMM_WORLD) {
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Ibarrier(ranks, &request);
  for (int done = 0; MPI_Test(&request, &done, MPI_STATUS_IGNORE) == MPI_SUCCESS && done == 0;) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

int world_rank() {
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  return rank;
}

MPI_Comm first_ranks(int size) {
  static std::map<int, MPI_Comm> known;
  if (!known.contains(size))
    MPI_Comm_split(MPI_COMM_WORLD, world_rank() < size ? 0 : MPI_UNDEFINED, 0, &known[size]);
  return known[size];
}

}  // namespace

void test::on_every_backend(const Body& body, const Worlds& worlds) {
  for (const int size : worlds.sizes) {
    REQUIRE(size <= processes);
    for (const bool on_ring : {false, true}) {
      try {
        if (MPI_Comm comm = first_ranks(size); comm != MPI_COMM_NULL) {
          gw::Mpi world{comm, worlds.options};
          gw::AnyBackend backend = on_ring ? gw::AnyBackend(gw::Ring{world}) : gw::AnyBackend(world);
          wait_for_all(comm);  // A test's fault must not reach a slow rank in its constructor.
          run_labelled(body, backend, on_ring ? "Ring over Mpi" : "Mpi");
        }
      } catch (const Quit&) {  // NOLINT(bugprone-empty-catch): see Quit
      } catch (const std::exception& error) {
        FAIL_CHECK(std::string(error.what()));
      }
      wait_for_all();
    }
  }
}

int main(int argc, char** argv) {
  int granted = 0;
  int size = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &granted);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  if (size != processes) {
    std::cerr << "run this under mpiexec -n " << processes << '\n';
    return 2;
  }
  std::ostringstream report;
  doctest::Context context(argc, argv);
  context.setCout(&report);
  const int status = context.run();
  if (status != 0 || world_rank() == 0) std::cout << report.str() << std::flush;
  wait_for_all();
  MPI_Finalize();
  return status;
}
