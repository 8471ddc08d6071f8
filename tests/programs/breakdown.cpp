// breakdown FAULT MOMENT FOLDER: a job in which rank 1 breaks down. breakdown_test.py checks how it ends.

#include <csignal>
#include <cstdlib>
#include <gradwire/gradwire.hpp>
#include <gradwire/io.hpp>
#include <gradwire/mpi.hpp>
#include <iostream>
#include <string>
#include <vector>

namespace gw = gradwire;

namespace {

/// Takes a rank out of a save, to end as if its work were done.
struct Return {};

/// The link that bench/two-hosts makes.
void cut_link() {
  // NOLINTNEXTLINE(cert-env33-c,concurrency-mt-unsafe)
  if (std::system("ip link set wire down") != 0) throw std::runtime_error("there is no link to cut");
}

class Plan {
 public:
  Plan(std::string fault, std::string moment) : fault_(std::move(fault)), moment_(std::move(moment)) {}

  [[nodiscard]] bool saves_alone() const { return fault_ == "lone-save"; }

  void reach(std::string_view moment) const {
    if (gw::find_launcher().value_or(gw::Launcher()).rank != 1 || moment != moment_) return;
    if (fault_ == "throw") throw std::runtime_error("the data loader broke");
    if (fault_ == "return") throw Return();
    if (fault_ == "cut") return cut_link();
    static_cast<void>(std::raise(fault_ == "kill" ? SIGKILL : SIGSTOP));
  }

 private:
  std::string fault_, moment_;
};

/// A save visits state twice: to list it, and then, with its files half written, to send it.
struct Tripwire {
  std::function<void()> trip;
  int visits = 0;

  void visit_state(gw::StateVisitor /*visit*/) {
    if (++visits == 2) trip();
  }
};

void train(gw::Mpi& world, const Plan& plan, const std::string& folder) try {
  std::vector<float> w(100'000), g(100'000, 1);
  gw::Parameters params;
  params.add("w", w, g);
  plan.reach("start");
  gw::DataParallel dp(world, params, gw::Dense{}, gw::Adam{});
  if (std::filesystem::exists(folder)) gw::load(folder, dp);
  dp.step();
  gw::save(folder, dp);
  if (plan.saves_alone() && world.rank() == 0) gw::save(folder, dp);
  dp.begin();
  plan.reach("step");
  dp.step();
  Tripwire tripwire{[&] { plan.reach("save"); }};
  gw::save(folder, dp, tripwire);
  if (world.rank() == 0) std::cout << "finished\n";
} catch (const Return&) {  // NOLINT(bugprone-empty-catch): see Return
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 4) throw std::runtime_error("usage: breakdown FAULT MOMENT FOLDER");
  const Plan plan(argv[1], argv[2]);
  plan.reach("launch");
  gw::Mpi world;
  train(world, plan, argv[3]);
  return 0;
} catch (const Return&) {
  return 0;
} catch (const std::exception& error) {
  std::cerr << std::string(error.what()) + '\n';
  return 1;
}
