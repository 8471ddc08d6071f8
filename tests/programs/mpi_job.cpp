// A job in which rank 1 misbehaves as its argument says. mpi_job_test.py checks how the job ends.

#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <gradwire/gradwire.hpp>
#include <gradwire/mpi.hpp>
#include <iostream>
#include <numeric>
#include <ranges>
#include <string>
#include <vector>

namespace gw = gradwire;

namespace {

void break_down(const std::string& fault) {
  if (fault == "throw") throw std::runtime_error("the data loader broke");
  if (fault == "kill") static_cast<void>(std::raise(SIGKILL));
  if (fault == "stall") std::this_thread::sleep_for(std::chrono::seconds(100));
}

void train(gw::Mpi& world, const std::string& fault) {
  std::vector<float> w(100'000), g(100'000);
  gw::Parameters params;
  params.add(fault == "disagree" && world.rank() == 1 ? "other" : "w", w, g);
  gw::DataParallel dp(world, params, gw::Dense{}, gw::Sgd{});
  for (int step = 0; step < 5; ++step) {
    if (step == 2 && world.rank() == 1) {
      break_down(fault);
      if (fault == "return") return;
      if (fault == "skip") continue;
    }
    if (fault == "one-thread") dp.begin();
    dp.step();
  }
  world.barrier();
  if (world.rank() == 0) std::cout << "finished on " << world.size() << " ranks\n";
}

void train_with_a_server(gw::Mpi& world, const std::string& fault) {
  std::vector<float> w(100'000), g(100'000);
  gw::Parameters params;
  params.add("w", w, g);
  gw::ParameterServer server(world, params, gw::Dense{}, gw::Sgd{}, {.asynchronous = true});
  if (server.is_server()) return server.serve();
  for (int step = 0; step < 50; ++step) {
    if (step == 2 && world.rank() == 1) {
      break_down(fault);
      if (fault == "return") return;
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
    server.step();
  }
  server.settle();
  if (world.rank() == 0) std::cout << "finished on " << server.world().size() << " workers\n" << std::flush;
}

/// Memory from `allocate` works whether it can be shared or not, and freeing it makes room for more.
void share(gw::Mpi& world) {
  for (const int count : {3'000'000, 3'000'000, 20'000'000}) {
    gw::Buffer<int> data = world.allocate<int>(count);
    std::iota(data.begin(), data.end(), world.rank());
    const pid_t child = fork();  // As a data loader's worker is made.
    if (child == 0) {
      data = {};
      _exit(0);
    }
    waitpid(child, nullptr, 0);
    world.all_reduce(data, gw::Op::max);
    if (!std::ranges::equal(data, std::views::iota(world.size() - 1, world.size() - 1 + count)))
      throw std::runtime_error("all_reduce is wrong");
  }
}

/// MPI starts first, since it needs files of its own.
void run_with_small_files(rlim_t megabytes) {
  MPI_Init(nullptr, nullptr);
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  const rlimit limit{megabytes << 20U, megabytes << 20U};
  if (rank == 1) setrlimit(RLIMIT_FSIZE, &limit);
  {
    gw::Mpi world({.log = [](std::string_view line) { std::cerr << std::string(line) + '\n'; }});
    share(world);
    train(world, "");
  }
  MPI_Finalize();
}

}  // namespace

int main(int argc, char** argv) try {
  const std::string fault = argc > 1 ? argv[1] : "";
  if (fault == "small-files") {
    run_with_small_files(std::stoul(argv[2]));
    return 0;
  }
  if (fault == "one-thread") MPI_Init(nullptr, nullptr);
  {
    gw::Mpi world;
    fault == "server" ? train_with_a_server(world, argv[2]) : train(world, fault);
  }
  if (fault == "again") const gw::Mpi second;
  return 0;
} catch (const std::exception& error) {
  std::cerr << std::string(error.what()) + '\n';
  return 1;
}
