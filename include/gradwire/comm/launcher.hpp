#pragma once

#include <array>
#include <optional>
#include <string_view>

#include "gradwire/comm/options.hpp"

namespace gradwire {

/// The program that started this process as one of a job's ranks.
struct Launcher {
  std::string_view name;
  int rank = 0;
  int size = 1;
};

/// Reads the environment, and starts nothing.
inline std::optional<Launcher> find_launcher() {
  struct Known {
    std::string_view name;
    const char *proof, *rank, *size;
  };
  // Slurm comes last, because the others also run inside it.
  constexpr std::array known{
      Known{"Open MPI's mpiexec", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
      Known{"MPICH's mpiexec", "MPI_LOCALNRANKS", "PMI_RANK", "PMI_SIZE"},
      Known{"torchrun", "TORCHELASTIC_RUN_ID", "RANK", "WORLD_SIZE"},
      Known{"srun", "SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"}};
  const auto number = [](const char* variable) -> std::optional<int> {
    const auto value = detail::parse_number(detail::environment(variable).value_or(""));
    if (!value || *value < 0 || *value > 1e9) return std::nullopt;
    return static_cast<int>(*value);
  };
  for (const Known& launcher : known) {
    const auto size = number(launcher.size);
    if (detail::environment(launcher.proof) && size)
      return Launcher{launcher.name, number(launcher.rank).value_or(0), *size};
  }
  return std::nullopt;
}

}  // namespace gradwire
