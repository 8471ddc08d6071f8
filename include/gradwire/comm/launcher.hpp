#pragma once

#include <algorithm>
#include <array>
#include <charconv>
#include <fstream>
#include <optional>
#include <sstream>
#include <string>
#include <string_view>
#include <vector>

#include "gradwire/comm/options.hpp"
#include "gradwire/core/algorithms.hpp"

namespace gradwire {

/// The program that started this process as one of a job's ranks.
struct Launcher {
  std::string_view name;
  int rank = 0;
  int size = 1;
  int local_rank = 0;  ///< Among the ranks on this host, by which each can choose its GPU.

  /// Whether an `Mpi` can join its processes.
  [[nodiscard]] bool starts_mpi() const { return name == "srun" || name.ends_with("mpiexec"); }
};

namespace detail {

/// The whole number that a launcher has put in an environment variable, or nothing if it holds anything else.
inline std::optional<int> count_in(const char* variable) {
  const std::string_view typed = trimmed(environment(variable).value_or(""));
  int count = 0;
  const auto [end, error] = std::from_chars(typed.data(), typed.data() + typed.size(), count);
  if (error != std::errc() || end != typed.data() + typed.size() || count < 0) return std::nullopt;
  return count;
}

/// The variables that one kind of launcher sets.
struct LauncherKind {
  std::string_view name;
  const char *proof, *rank, *size, *local_rank;
  bool starts_mpi;

  static constexpr std::string_view plain = "the launcher that set RANK and WORLD_SIZE";

  /// Throws unless the variables make sense.
  GRADWIRE_COLD [[nodiscard]] Launcher read() const {
    const auto number = [&](const char* variable, bool needed) {
      const auto typed = environment(variable);
      if (!typed && needed) {
        throw InvalidArgument(
            text(variable, " is not set, but ", variable == rank ? size : rank,
                 " is. Set both for a rank of a job, or neither for a process on its own."));
      }
      if (typed && !count_in(variable))
        throw InvalidArgument(
            text(variable, " is ", in_quotes(*typed), ". It must be a whole number from 0."));
      return count_in(variable).value_or(0);
    };
    const Launcher found{name, number(rank, !starts_mpi), number(size, true), number(local_rank, false)};
    if (found.rank < found.size) return found;
    throw InvalidArgument(text(name, " says that this is rank ", found.rank, " of ", found.size, ". ", rank,
                               " must be below ", size, "."));
  }

  /// Whether a process whose /proc/PID/environ reads `block` had this process's values already.
  GRADWIRE_COLD [[nodiscard]] bool is_set_in(const std::string& block) const {
    const std::string nul(1, '\0');
    return all_of(std::array{proof, rank, size}, [&](const char* variable) {
      const auto value = environment(variable);
      return !value || (nul + block).find(text(nul, variable, "=", *value, nul)) != std::string::npos;
    });
  }
};

/// Every launcher that has left its variables here, in the order in which they most often nest, from the
/// inside.
GRADWIRE_COLD inline std::vector<LauncherKind> launchers_present() {
  constexpr LauncherKind torchrun{"torchrun",   "TORCHELASTIC_RUN_ID", "RANK",
                                  "WORLD_SIZE", "LOCAL_RANK",          false};
  constexpr LauncherKind plain{LauncherKind::plain, "RANK", "RANK", "WORLD_SIZE", "LOCAL_RANK", false};
  constexpr std::array of_mpi{
      LauncherKind{"Open MPI's mpiexec", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK",
                   "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", true},
      LauncherKind{"MPICH's mpiexec", "MPI_LOCALNRANKS", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", true},
      LauncherKind{"srun", "SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID",
                   true}};
  std::vector<LauncherKind> present;
  for (const LauncherKind& kind : of_mpi) {
    if (environment(kind.proof) && environment(kind.size)) present.push_back(kind);
  }
  const bool has_rank = environment("RANK").has_value(), has_size = environment("WORLD_SIZE").has_value();
  if (environment(torchrun.proof) && (has_rank || has_size)) {
    present.insert(present.begin(), torchrun);
    return present;
  }
  // Job scripts export half of the pair, or copy it from their launcher, and RANK alone may mean anything.
  const bool one_process = count_in("WORLD_SIZE").value_or(has_size ? 0 : 1) == 1 &&
                           count_in("RANK").value_or(has_rank ? 1 : 0) == 0;
  const bool copied = any_of(present, [](const LauncherKind& kind) {
    return count_in(kind.rank) == count_in("RANK") && count_in(kind.size) == count_in("WORLD_SIZE");
  });
  const bool meant = (has_rank && has_size) || (present.empty() && (has_size || environment("MASTER_ADDR")));
  const auto is_srun = [](const LauncherKind& kind) { return kind.name == "srun"; };
  if (meant && !one_process && !copied)
    present.insert(std::find_if(present.begin(), present.end(), is_srun), plain);
  return present;
}

/// Empty if it cannot be read.
GRADWIRE_COLD inline std::string process_file(std::string_view process, std::string_view name) {
  std::ostringstream content;
  content << std::ifstream(text("/proc/", process, "/", name), std::ios::binary).rdbuf();
  return content.str();
}

GRADWIRE_COLD inline std::string parent_of(std::string_view process) {
  const std::string status = process_file(process, "status");
  constexpr std::string_view label = "\nPPid:\t";
  const std::size_t at = status.find(label);
  return at == std::string::npos
             ? "0"
             : status.substr(at + label.size(), status.find('\n', at + 1) - at - label.size());
}

/// The variables do not say how launchers nest, but this process's ancestors do: on the way up, those of the
/// innermost launcher vanish first. Where the ancestors cannot tell, the order of `present` decides.
GRADWIRE_COLD inline LauncherKind innermost_of(const std::vector<LauncherKind>& present) {
  for (std::string process = "self"; present.size() > 1;) {
    process = parent_of(process);
    const std::string block = process_file(process, "environ");
    for (const LauncherKind& kind : present) {
      if (!kind.is_set_in(block)) return kind;
    }
  }
  return present.front();
}

/// The id of the nearest ancestor that lacks the launcher's variables, which its ranks on this host share.
GRADWIRE_COLD inline std::string launcher_process(const Launcher& launcher) {
  const std::vector<LauncherKind> present = launchers_present();
  const LauncherKind& kind =
      present[find_index(present, [&](const LauncherKind& each) { return each.name == launcher.name; })];
  std::string process = parent_of("self");
  while (kind.is_set_in(process_file(process, "environ"))) process = parent_of(process);
  return process;
}

}  // namespace detail

/// The innermost launcher, by the environment. It starts nothing. Throws `InvalidArgument` if that launcher's
/// variables are malformed or contradict each other.
GRADWIRE_COLD inline std::optional<Launcher> find_launcher() {
  const std::vector<detail::LauncherKind> present = detail::launchers_present();
  if (present.empty()) return std::nullopt;
  return detail::innermost_of(present).read();
}

}  // namespace gradwire
