#pragma once

#include <array>
#include <optional>
#include <string_view>

#include "gradwire/comm/options.hpp"

namespace gradwire {
namespace detail {

/// The whole number that a launcher has put in an environment variable.
inline std::optional<int> count_in(const char* variable) {
  const auto value = parse_number(environment(variable).value_or(""));
  if (!value || *value < 0 || *value > 2e9) return std::nullopt;
  return static_cast<int>(*value);
}

}  // namespace detail

/// The program that started this process as one of a job's ranks.
struct Launcher {
  std::string_view name;
  int rank = 0;
  int size = 1;
  int local_rank = 0;  ///< Among the ranks on this host, by which each can choose its GPU.
};

/// Reads the environment, and starts nothing.
inline std::optional<Launcher> find_launcher() {
  struct Known {
    std::string_view name;
    const char *proof, *rank, *size, *local_rank;
  };
  // Slurm comes last, because the others also run inside it.
  constexpr std::array known{
      Known{"Open MPI's mpiexec", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE",
            "OMPI_COMM_WORLD_LOCAL_RANK"},
      Known{"MPICH's mpiexec", "MPI_LOCALNRANKS", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"},
      Known{"torchrun", "TORCHELASTIC_RUN_ID", "RANK", "WORLD_SIZE", "LOCAL_RANK"},
      Known{"srun", "SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"}};
  const auto number = detail::count_in;
  for (const Known& launcher : known) {
    const auto size = number(launcher.size);
    if (detail::environment(launcher.proof) && size)
      return Launcher{launcher.name, number(launcher.rank).value_or(0), *size,
                      number(launcher.local_rank).value_or(0)};
  }
  return std::nullopt;
}

}  // namespace gradwire
