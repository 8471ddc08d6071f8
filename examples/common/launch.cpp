#include "launch.hpp"

#include <cblas.h>

#include <algorithm>
#include <gradwire/comm/ring.hpp>
#include <gradwire/comm/threads.hpp>
#include <gradwire/device/cores.hpp>
#include <gradwire/tcp.hpp>
#include <iostream>
#include <mutex>
#include <stdexcept>
#include <string>

#if GRADWIRE_TRAIN_MPI
#include <gradwire/mpi.hpp>
#endif

#include "gpu.hpp"
#include "signals.hpp"

namespace gw = gradwire;

namespace train {
namespace {

/// One write, so that the lines of several ranks do not mix.
void complain(std::string_view message) { std::cerr << std::string(message) + '\n'; }

void run_rank(const Job& job, gw::AnyBackend& world) {
  const OutputLock lock = job.join(world);
  static std::once_flag in_this_process;
  std::call_once(in_this_process, openblas_set_num_threads, cores_of_rank(world));
  gw::AnyBackend backend = job.settings().backend == "ring" ? gw::Ring{world} : world;
  if (!world.swarm() && world.rank() >= world.size() - job.settings().strategy.server_ranks())
    return serve(job, backend);
  job.settings().device == "cuda" ? run_on_gpu(job, backend) : job.work_on_host(backend);
}

void check_launch(const Settings& settings, const std::optional<gw::Launcher>& launcher) {
  if (launcher && launcher->size > 1 && settings.backend == "threads") {
    throw std::runtime_error(std::string(launcher->name) + " started " + std::to_string(launcher->size) +
                             " processes, and with --backend threads each would train alone. Use --backend "
                             "tcp, or mpi under mpiexec.");
  }
  const int gpus = settings.device == "cuda" ? count_gpus() : 0, ranks = settings.ranks.value_or(1);
  if (launcher) return;
  if (settings.backend == "mpi" && ranks != 1) {
    throw std::runtime_error("--ranks counts threads. For MPI, run: mpiexec -n " + std::to_string(ranks) +
                             " " + settings.program + " --backend mpi");
  }
  if (settings.backend == "nccl" && ranks > gpus) {
    throw std::runtime_error("nccl needs a GPU for each of the " + std::to_string(ranks) +
                             " ranks, and finds " + std::to_string(gpus) +
                             ". With --backend threads --device cuda, ranks share them.");
  }
}

/// A launcher overrules --ranks, which a run's settings.toml may have kept from another start.
void run_over_tcp(Settings settings, const MakeJob& make_job) {
  if (settings.backend.empty()) settings.backend = "tcp";
  const auto has_ranks = [](const gw::detail::LauncherKind& kind) {
    return gw::detail::count_in(kind.size) > 1;
  };
  const bool launched = !settings.rank && std::ranges::any_of(gw::detail::launchers_present(), has_ranks);
  const std::unique_ptr<const Job> job = make_job(settings);
  gw::Tcp world({.address = settings.address,
                 .rank = settings.rank,
                 .ranks = launched ? std::nullopt : settings.ranks});
  run_rank(*job, world);
}

void run_in_swarm(const Settings& settings, const MakeJob& make_job) {
  const std::unique_ptr<const Job> job = make_job(settings);
  gw::SwarmOptions options{.join = settings.join, .min_ranks = settings.min_ranks.value_or(1)};
  if (settings.join.empty()) options.listen = "0.0.0.0:29500";
  if (!settings.listen.empty()) options.listen = settings.listen;
  if (settings.strategy.silence) options.silence = gw::Seconds(*settings.strategy.silence);
  gw::Swarm world(options);
  run_rank(*job, world);
}

void launch(Settings settings, const MakeJob& make_job) {
  if (settings.backend == "swarm") return run_in_swarm(settings, make_job);
  if (settings.asks_for_tcp()) return run_over_tcp(settings, make_job);
  std::optional<gw::Launcher> launcher = gw::find_launcher();
  if (launcher && launcher->name == "srun" && launcher->size == 1)
    launcher.reset();  // As of a shell on a node.
  if (launcher && !launcher->starts_mpi() && (settings.backend.empty() || settings.backend == "ring"))
    return run_over_tcp(settings, make_job);
  if (settings.backend.empty()) settings.backend = launcher ? "mpi" : "threads";
  check_launch(settings, launcher);

  const std::unique_ptr<const Job> owner = make_job(settings);
  const Job& job = *owner;
  const bool on_nccl = settings.backend == "nccl";
  if (on_nccl && launcher && !launcher->name.ends_with("mpiexec")) return run_on_gpu(job, *launcher);
  if (settings.backend == "mpi" || (launcher && settings.backend != "threads")) {
#if GRADWIRE_TRAIN_MPI
    gw::Mpi world;
    return run_rank(job, world);
#else
    throw std::runtime_error(
        "this program was built without MPI. Install MPICH or Open MPI, and build it again.");
#endif
  }
  const int workers = settings.strategy.simulate
                          ? 1
                          : settings.ranks.value_or(on_nccl ? count_gpus() : settings.default_threads);
  const std::int64_t threads = std::int64_t{workers} + settings.strategy.server_ranks();
  gw::run_threads(threads, [&](gw::Threads& world) { run_rank(job, world); });
}

}  // namespace

int cores_of_rank(const gw::AnyBackend& world) {
  const int share = static_cast<int>(gw::detail::Cores::of_this_thread().count) / world.local_size();
  return std::max(1, gw::detail::count_in("OMP_NUM_THREADS").value_or(share));
}

int run_program(const std::string& name, const std::function<std::optional<int>(Settings&)>& parse,
                const MakeJob& make_job) try {
  Settings settings;
  settings.program = name;
  if (const std::optional<int> status = parse(settings)) return *status;
  launch(settings, make_job);
  return stop_signal == 0 ? 0 : 128 + stop_signal;
} catch (const gw::Error& error) {
  complain(error.what());
  return 1;
} catch (const std::exception& error) {
  complain(name + ": " + error.what());
  return 1;
}

}  // namespace train
