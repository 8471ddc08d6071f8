// A job in which rank 1 misbehaves as its argument says. mpi_job_test.py checks how the job ends.

#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <fstream>
#include <future>
#include <gradwire/gradwire.hpp>
#include <gradwire/mpi.hpp>
#include <iostream>
#include <limits>
#include <numeric>
#include <ranges>
#include <string>
#include <vector>

namespace gw = gradwire;

namespace {

/// What a child of `fork` throws to leave main, and so to destroy its copy of everything.
struct ChildIsDone {};

/// Makes the file PAUSE once the others wait. The test stops the whole job, removes the file, and continues
/// it.
void let_the_job_be_stopped() {
  const std::filesystem::path file = std::getenv("PAUSE");  // NOLINT(concurrency-mt-unsafe): nothing sets one
  std::this_thread::sleep_for(std::chrono::milliseconds(200));
  std::ofstream(file).put('.');
  do std::this_thread::sleep_for(std::chrono::milliseconds(100));
  while (exists(file));
  std::this_thread::sleep_for(std::chrono::milliseconds(100));
}

/// Returns true in the child, unless it throws there.
bool fork_and_wait(bool child_throws) {
  std::cout << std::flush;
  const pid_t child = fork();
  if (child == 0) {
    alarm(10);
    if (child_throws) throw ChildIsDone();
    return true;
  }
  int status = 0;
  waitpid(child, &status, 0);
  if (status != 0) throw std::runtime_error("the child ended with status " + std::to_string(status));
  return false;
}

/// Returns whether this process should return at once.
bool break_down(const std::string& fault) {
  if (fault == "pause") let_the_job_be_stopped();
  if (fault == "fork") return fork_and_wait(true) || fork_and_wait(false);
  if (fault == "orphan") {
    if (fork() == 0) {
      std::this_thread::sleep_for(std::chrono::seconds(40));
      _exit(0);
    }
    static_cast<void>(std::raise(SIGKILL));
  }
  if (fault == "throw") throw std::runtime_error("the data loader broke");
  if (fault == "kill") static_cast<void>(std::raise(SIGKILL));
  if (fault == "stall") std::this_thread::sleep_for(std::chrono::seconds(100));
  return fault == "return";
}

void train(gw::Mpi& world, const std::string& fault) {
  std::vector<float> w(100'000), g(100'000);
  gw::Parameters params;
  params.add(fault == "disagree" && world.rank() == 1 ? "other" : "w", w, g);
  gw::DataParallel dp(world, params, gw::Dense{}, gw::Sgd{});
  for (int step = 0; step < 5; ++step) {
    if (step == 2 && world.rank() == 1) {
      if (break_down(fault)) return;
      if (fault == "skip") continue;
    }
    if (fault == "one-thread") dp.begin();
    dp.step();
  }
  world.barrier();
  if (world.rank() == 0) std::cout << "finished on " << world.size() << " ranks\n";
}

void train_with_a_server(gw::Mpi& world, const std::string& fault, bool asynchronous) {
  std::vector<float> w(100'000), g(100'000);
  gw::Parameters params;
  params.add("w", w, g);
  gw::ParameterServer server(world, params, gw::Dense{}, gw::Sgd{}, {.asynchronous = asynchronous});
  if (server.is_server()) return server.serve();
  for (int step = 0; step < 50; ++step) {
    if (step == 2 && world.rank() == 1 && break_down(fault)) return;
    if (step == 2 && world.rank() == 1 && fault == "barrier") server.world().barrier();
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
      std::ranges::fill(data, std::numeric_limits<int>::max());
      data = {};
      _exit(0);
    }
    waitpid(child, nullptr, 0);
    world.all_reduce(data, gw::Op::max);
    if (!std::ranges::equal(data, std::views::iota(world.size() - 1, world.size() - 1 + count)))
      throw std::runtime_error("all_reduce is wrong");
  }
}

/// Rank 1 is in a call of the world when a second thread makes one on another channel.
void call_from_two_threads(gw::Mpi& world, const std::atomic<bool>& waiting) {
  gw::AnyBackend other = world.split(0);
  if (world.rank() != 1) return std::this_thread::sleep_for(std::chrono::seconds(100));
  const std::future<void> first = std::async(std::launch::async, [&] { world.barrier(); });
  while (!waiting) std::this_thread::sleep_for(std::chrono::milliseconds(10));
  other.barrier();
}

/// MPI starts first, since it needs files of its own.
void run_with_small_files(rlim_t megabytes) {
  MPI_Init(nullptr, nullptr);
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  const rlimit limit{megabytes << 20U, megabytes << 20U};
  if (rank == 1 || megabytes == 1) setrlimit(RLIMIT_FSIZE, &limit);
  {
    gw::Mpi world;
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
  if (fault == "launcher") {
    const gw::Launcher launcher = gw::find_launcher().value_or(gw::Launcher{"none"});
    std::cout << std::string(launcher.name) + ": " + std::to_string(launcher.rank) + " of " +
                     std::to_string(launcher.size) + '\n';
    return 0;
  }
  if (fault == "two-threads") {
    std::atomic<bool> waiting = false;
    gw::Mpi world({.log = [&](std::string_view /*half is gone*/) { waiting = true; }},
                  gw::MpiThreads::serialized);
    call_from_two_threads(world, waiting);
    return 0;
  }
  if (fault == "one-thread") MPI_Init(nullptr, nullptr);
  if (fault == "pause-start" && gw::find_launcher().value_or(gw::Launcher()).rank == 1)
    let_the_job_be_stopped();
  {
    gw::Mpi world;
    fault.ends_with("server") ? train_with_a_server(world, argv[2], fault == "server") : train(world, fault);
    if (fault == "pause-end" && world.rank() == 1) let_the_job_be_stopped();
  }
  if (fault == "again") const gw::Mpi second;
  return 0;
} catch (const ChildIsDone&) {
  return 0;
} catch (const std::exception& error) {
  std::cerr << std::string(error.what()) + '\n';
  return 1;
}
