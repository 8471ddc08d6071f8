// frozen_peer sender|receiver [slow]: rank 1 freezes in the middle of a long message, and goes on after rank
// 0 has given up and put its buffer to another use. mpi_job_test.py checks that MPI neither reads nor writes
// that buffer then. With `slow`, gradwire finds a delay on the link, and so sends in short pieces.

#include <sys/resource.h>

#include <algorithm>
#include <gradwire/mpi.hpp>
#include <iostream>
#include <string>
#include <thread>
#include <utility>
#include <vector>

namespace gw = gradwire;

namespace {

constexpr int sent = 1, reused = 2;

bool slow = false, short_pieces = false;

/// Before rank 1 freezes, its MPI gets the time to offer a long piece. Rank 0 takes that up only afterwards.
void freeze_once(int bytes, bool receives) {
  static bool frozen = false;
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  if (bytes < 8000 || std::exchange(frozen, true)) return;
  short_pieces = bytes == 8000;
  if (rank == 0) return std::this_thread::sleep_for(std::chrono::milliseconds(receives ? 300 : 0));
  for (int round = 0, found = 0; round < (short_pieces ? 0 : 20); ++round) {
    MPI_Iprobe(0, 0, MPI_COMM_WORLD, &found, MPI_STATUS_IGNORE);
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  std::this_thread::sleep_for(std::chrono::milliseconds(2500));
}

/// MPI may set up its way for long messages only when it first needs it, and that takes both ranks.
void warm_up(int rank) {
  std::vector<int> data(1 << 20);
  MPI_Sendrecv_replace(data.data(), 1 << 20, MPI_INT, 1 - rank, 0, 1 - rank, 0, MPI_COMM_WORLD,
                       MPI_STATUS_IGNORE);
}

/// Whatever MPI still means to do, it does in here.
void let_mpi_work() {
  for (int round = 0; round < 20; ++round) {
    MPI_Barrier(MPI_COMM_WORLD);
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
}

}  // namespace

// MPI's profiling interface lets a program stand between a library and MPI.
// NOLINTBEGIN(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
extern "C" int MPI_Isend(const void* data, int count, MPI_Datatype type, int to, int tag, MPI_Comm comm,
                         MPI_Request* request) {
  const int code = PMPI_Isend(data, count, type, to, tag, comm, request);
  freeze_once(count, false);
  return code;
}

extern "C" int MPI_Irecv(void* data, int count, MPI_Datatype type, int from, int tag, MPI_Comm comm,
                         MPI_Request* request) {
  freeze_once(count, true);
  return PMPI_Irecv(data, count, type, from, tag, comm, request);
}

extern "C" int MPI_Iallreduce(const void* from, void* to, int count, MPI_Datatype type, MPI_Op op,
                              MPI_Comm comm, MPI_Request* request) {
  if (slow) std::this_thread::sleep_for(std::chrono::milliseconds(5));
  return PMPI_Iallreduce(from, to, count, type, op, comm, request);
}
// NOLINTEND(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)

int main(int argc, char** argv) try {
  const int sender = argc > 1 && std::string(argv[1]) == "sender" ? 1 : 0;
  slow = argc > 2;
  MPI_Init(nullptr, nullptr);
  const rlimit no_shared_memory{1 << 20, 1 << 20};
  setrlimit(RLIMIT_FSIZE, &no_shared_memory);
  {
    gw::Mpi world({.timeout = gw::Seconds(1)});
    std::vector<int> data(1 << 22, world.rank() == sender ? sent : 0);
    warm_up(world.rank());
    bool gave_up = false;
    try {
      world.rank() == sender ? world.send(data, 1 - sender) : world.recv(data, sender);
    } catch (const gw::Error&) {
      gave_up = true;
    }
    if (world.rank() == 0) std::ranges::fill(data, reused);
    let_mpi_work();
    const std::ptrdiff_t marks = std::ranges::count(data, reused);
    // The sockets' buffers may take all short pieces, and the send then ends in time.
    const bool must_give_up = sender == 1 || !short_pieces;
    const bool untouched =
        world.rank() == 0 ? (gave_up || !must_give_up) && marks == std::ssize(data) : marks == 0;
    if (slow && short_pieces) std::cout << "short pieces\n";
    std::cout << (untouched ? "untouched\n" : "a buffer was used too late\n") << std::flush;
  }
  // Over TCP, MPICH 4.0 hangs in MPI_Finalize unless all ranks have stopped polling before it.
  MPI_Barrier(MPI_COMM_WORLD);
  std::this_thread::sleep_for(std::chrono::milliseconds(500));
  MPI_Finalize();
  return 0;
} catch (const std::exception& error) {
  std::cerr << std::string(error.what()) + '\n';
  return 1;
}
