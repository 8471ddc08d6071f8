// What the environment alone says. Launchers that are real ancestors are in programs/mpi_job_test.py.

#include <gradwire/comm/launcher.hpp>
#include <gradwire/comm/threads.hpp>
#include <list>

#include "support/processes.hpp"

using test::Variable;

namespace {

using Environment = std::initializer_list<std::pair<const char*, const char*>>;

std::string found_under(Environment environment) {
  std::list<Variable> variables;
  for (const auto& [name, value] : environment) variables.emplace_back(name, value);
  const std::optional<gw::Launcher> launcher = gw::find_launcher();
  if (!launcher) return "none";
  return std::string(launcher->name) + ": " + std::to_string(launcher->rank) + " of " +
         std::to_string(launcher->size);
}

void check_refused(Environment environment, const std::string& words) {
  test::check_error<gw::InvalidArgument>([&] { found_under(environment); }, {words});
}

}  // namespace

TEST_CASE("RANK and WORLD_SIZE are a launcher, unless they tell of no other process") {
  CHECK(found_under({{"RANK", "1"}, {"WORLD_SIZE", " 2\n"}}).ends_with("WORLD_SIZE: 1 of 2"));
  CHECK(found_under({{"RANK", "010"}, {"WORLD_SIZE", "12"}}).ends_with(": 10 of 12"));
  CHECK(found_under({}) == "none");
  CHECK(found_under({{"RANK", "0"}, {"WORLD_SIZE", "1"}, {"MASTER_ADDR", "a"}}) == "none");
  CHECK(found_under({{"MASTER_ADDR", "a"}}) == "none");
  CHECK(found_under({{"RANK", "16"}}) == "none");
}

TEST_CASE("a launcher's variables that make no sense are an error that names them") {
  check_refused({{"RANK", "2"}, {"WORLD_SIZE", "2"}}, "rank 2 of 2. RANK must be below WORLD_SIZE");
  check_refused({{"RANK", "0"}, {"WORLD_SIZE", "0"}}, "rank 0 of 0");
  check_refused({{"RANK", "1"}, {"WORLD_SIZE", "1"}}, "rank 1 of 1");
  for (const std::string typed : {"1.5", "-1", "one", "1e0", "99999999999"}) {
    check_refused({{"RANK", typed.c_str()}, {"WORLD_SIZE", "4"}}, "RANK is \"" + typed);
    check_refused({{"RANK", "0"}, {"WORLD_SIZE", typed.c_str()}}, "WORLD_SIZE is \"" + typed);
    check_refused({{"SLURM_STEP_NUM_TASKS", typed.c_str()}}, "SLURM_STEP_NUM_TASKS is \"" + typed);
  }
  check_refused({{"RANK", "0"}, {"WORLD_SIZE", "2"}, {"LOCAL_RANK", "x"}}, "LOCAL_RANK is \"x\"");
  check_refused({{"WORLD_SIZE", "2"}}, "RANK is not set");
  check_refused({{"RANK", "1"}, {"MASTER_ADDR", "a"}}, "WORLD_SIZE is not set");
  check_refused({{"TORCHELASTIC_RUN_ID", "none"}, {"WORLD_SIZE", "2"}}, "RANK is not set");
}

TEST_CASE("where no ancestor tells how launchers nest, the usual order does") {
  const Variable tasks("SLURM_STEP_NUM_TASKS", "8"), task("SLURM_PROCID", "5");
  CHECK(found_under({}) == "srun: 5 of 8");
  CHECK(found_under({{"WORLD_SIZE", "32"}}) == "srun: 5 of 8");
  CHECK(found_under({{"RANK", "5"}, {"WORLD_SIZE", "8"}}) == "srun: 5 of 8");
  CHECK(found_under({{"RANK", "0"}, {"WORLD_SIZE", "1"}}) == "srun: 5 of 8");
  CHECK(found_under({{"RANK", "21"}, {"WORLD_SIZE", "32"}}).ends_with(": 21 of 32"));

  const Variable size("OMPI_COMM_WORLD_SIZE", "3"), rank("OMPI_COMM_WORLD_RANK", "2");
  CHECK(found_under({}) == "Open MPI's mpiexec: 2 of 3");
  CHECK(found_under({{"RANK", "1"}, {"WORLD_SIZE", "x"}}) == "Open MPI's mpiexec: 2 of 3");
  CHECK(found_under({{"TORCHELASTIC_RUN_ID", "none"}, {"RANK", "9"}, {"WORLD_SIZE", "12"}}) ==
        "torchrun: 9 of 12");
}

TEST_CASE("run_threads says that it does not join a launcher's other processes") {
  const auto run = [] { gw::run_threads(2, [](gw::Threads& world) { world.barrier(); }); };
  CHECK(test::stderr_of(run).empty());
  const Variable size("WORLD_SIZE", "2");
  CHECK(test::stderr_of(run).find("RANK is not set") != std::string::npos);
  const Variable rank("RANK", "1");
  CHECK(test::stderr_of(run) ==
        "gradwire: rank 1: the launcher that set RANK and WORLD_SIZE started 2 processes. The ranks of "
        "run_threads are in this process alone, and do not join other processes.\n");
}
