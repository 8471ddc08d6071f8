// gradwire-perf: starts its ranks, as threads or as the processes of a launcher.

#include <atomic>
#include <gradwire/gradwire.hpp>
#include <gradwire/tcp.hpp>
#include <iostream>
#include <stdexcept>

#if GRADWIRE_PERF_MPI
#include <gradwire/mpi.hpp>
#endif

#include "measure.hpp"
#include "report.hpp"

namespace perf {
namespace {

/// One write, so that the lines of several ranks do not mix.
void complain(std::string_view message) { std::cerr << std::string(message) + '\n'; }

/// Returns whether all results were right.
bool run_rank(const Settings& settings, gw::AnyBackend& world) {
  if (world.rank() == 0) require_writable(settings);
  bool right = true;
  const Work work = [&](gw::AnyBackend& backend, const Bench& bench) {
    if (settings.advise) return advise(settings, backend, bench);
    right = sweep(settings, backend, bench) == 0;
  };
  if (settings.on_gpu()) {
    run_on_gpu(settings, world, work);
  } else {
    gw::AnyBackend backend = settings.backend == "ring" ? gw::Ring{world} : world;
    work(backend, BenchOn(gw::Host()));
  }
  return right;
}

bool launch(Settings settings) {
  for (const std::string& codec : settings.codecs) gw::parse_codec(codec);
  // `Tcp` also takes a WORLD_SIZE without a RANK.
  const std::optional<gw::Launcher> launcher = settings.backend == "tcp" ? std::nullopt : gw::find_launcher();
  const bool wants_threads = settings.threads || settings.backend == "threads";
  // One task of srun may be a shell on a node.
  const bool launched = launcher && (launcher->size > 1 || (launcher->name != "srun" && !wants_threads));
  const bool over_tcp =
      settings.backend == "tcp" || (launched && !launcher->starts_mpi() && settings.backend != "mpi");
  if (settings.backend.empty()) settings.backend = launched ? "mpi" : "threads";
  if (over_tcp && settings.backend == "mpi") settings.backend = "tcp";
  gw::BackendOptions options;
  if (settings.timeout) options.timeout = gw::Seconds(*settings.timeout);

  if (launched || over_tcp || settings.backend == "mpi") {
    if (settings.backend == "threads" || settings.threads.value_or(1) != 1)
      throw std::runtime_error("ranks are either threads or the processes of a launcher, not both.");
    if (over_tcp) {
      gw::Tcp world(options);
      return run_rank(settings, world);
    }
#if GRADWIRE_PERF_MPI
    gw::Mpi world(options);
    return run_rank(settings, world);
#else
    throw std::runtime_error(
        "this program was built without MPI. Install MPICH or Open MPI, and build it again.");
#endif
  }
  std::atomic<bool> right = true;
  const auto rank = [&](gw::Threads& world) {
    if (!run_rank(settings, world)) right = false;
  };
  gw::run_threads(settings.threads.value_or(2), rank, options);
  return right;
}

}  // namespace
}  // namespace perf

int main(int argc, char** argv) try {
  const auto parsed = perf::parse_settings(argc, argv, gradwire::codec_specs);
  if (const int* status = std::get_if<int>(&parsed)) return *status;
  return perf::launch(std::get<perf::Settings>(parsed)) ? 0 : 1;
} catch (const std::bad_alloc&) {
  perf::complain("gradwire-perf: there is not enough memory. Lower --maxbytes.");
  return 1;
} catch (const std::exception& error) {
  const std::string cause = error.what();
  perf::complain(cause.starts_with(gradwire::Error::prefix) ? cause : "gradwire-perf: " + cause);
  return 1;
}
