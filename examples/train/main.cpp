// gradwire-train: starts the ranks of a job, as threads or as the processes of mpiexec.

#include <gradwire/gradwire.hpp>
#include <iostream>
#include <stdexcept>
#include <string>

#if GRADWIRE_TRAIN_MPI
#include <gradwire/mpi.hpp>
#endif

#include "job.hpp"
#include "settings.hpp"

namespace gw = gradwire;

namespace {

/// One write, so that the lines of several ranks do not mix.
void complain(std::string_view message) { std::cerr << std::string(message) + '\n'; }

void run_rank(const train::Job& job, gw::AnyBackend& world, bool on_ring) {
  if (!on_ring) return job.run(world);
  gw::Ring ring{world};
  job.run(ring);
}

void launch(train::Settings settings) {
  const std::optional<gw::Launcher> launcher = gw::find_launcher();
  const bool launched = launcher && launcher->size > 1;
  if (settings.backend.empty()) settings.backend = launched ? "mpi" : "threads";
  if (launched && settings.backend == "threads") {
    throw std::runtime_error(
        std::string(launcher->name) + " started " + std::to_string(launcher->size) +
        " processes, and with --backend threads each would train alone. Use --backend mpi.");
  }
  if (const int ranks = settings.ranks.value_or(1); !launcher && settings.backend == "mpi" && ranks != 1) {
    throw std::runtime_error("--ranks counts threads. For MPI, run: mpiexec -n " + std::to_string(ranks) +
                             " gradwire-train --backend mpi");
  }

  const train::Job job(settings);
  const bool on_ring = settings.backend == "ring";
  const gw::BackendOptions options{.log = complain};
  if (settings.backend == "mpi" || (on_ring && launcher)) {
#if GRADWIRE_TRAIN_MPI
    gw::Mpi world(options);
    return run_rank(job, world, on_ring);
#else
    throw std::runtime_error(
        "this program was built without MPI. Install MPICH or Open MPI, and build it again.");
#endif
  }
  gw::run_threads(
      settings.ranks.value_or(2), [&](gw::Threads& world) { run_rank(job, world, on_ring); }, options);
}

}  // namespace

int main(int argc, char** argv) try {
  const auto parsed = train::parse_settings(argc, argv, gw::codec_specs);
  if (const int* status = std::get_if<int>(&parsed)) return *status;
  launch(std::get<train::Settings>(parsed));
  return 0;
} catch (const gw::Error& error) {
  complain(error.what());
  return 1;
} catch (const std::exception& error) {
  complain(std::string("gradwire-train: ") + error.what());
  return 1;
}
