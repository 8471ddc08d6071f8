// A job in which rank 1 misbehaves as its argument says. mpi_job_test.py checks how the job ends.

#include <csignal>
#include <gradwire/gradwire.hpp>
#include <gradwire/mpi.hpp>
#include <iostream>
#include <string>
#include <vector>

namespace gw = gradwire;

namespace {

void train(gw::Mpi& world, const std::string& fault) {
  std::vector<float> w(100'000), g(100'000);
  gw::Parameters params;
  params.add(fault == "disagree" && world.rank() == 1 ? "other" : "w", w, g);
  gw::DataParallel dp(world, params, gw::Dense{}, gw::Sgd{});
  for (int step = 0; step < 5; ++step) {
    if (step == 2 && world.rank() == 1) {
      if (fault == "throw") throw std::runtime_error("the data loader broke");
      if (fault == "return") return;
      if (fault == "kill") static_cast<void>(std::raise(SIGKILL));
      if (fault == "stall") std::this_thread::sleep_for(std::chrono::seconds(100));
      if (fault == "skip") continue;
    }
    dp.step();
  }
  world.barrier();
  if (world.rank() == 0) std::cout << "finished on " << world.size() << " ranks\n";
}

}  // namespace

int main(int argc, char** argv) try {
  const std::string fault = argc > 1 ? argv[1] : "";
  {
    gw::Mpi world;
    train(world, fault);
  }
  if (fault == "again") const gw::Mpi second;
  return 0;
} catch (const std::exception& error) {
  std::cerr << std::string(error.what()) + '\n';
  return 1;
}
