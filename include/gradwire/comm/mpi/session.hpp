#pragma once

#include <mpi.h>

#include <algorithm>
#include <array>
#include <string>
#include <string_view>

#include "gradwire/comm/launcher.hpp"

namespace gradwire::detail {

/// Turns the result of an MPI call into an error.
inline void check_mpi(int code, std::string_view call) {
  if (code == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> reason{};
  int length = 0;
  MPI_Error_string(code, reason.data(), &length);
  std::replace(reason.begin(), reason.end(), '\n', ' ');
  throw Error(text(call, " failed: ", reason.data()));
}

inline bool mpi_finalized() {
  int finalized = 0;
  MPI_Finalized(&finalized);
  return finalized != 0;
}

inline bool mpi_running() {
  int initialized = 0;
  MPI_Initialized(&initialized);
  return initialized != 0 && !mpi_finalized();
}

/// Under another MPI's launcher every process would be rank 0 of 1, and train alone without a word.
inline void require_matching_launcher() {
  int size = 0;
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  const auto launcher = find_launcher();
  if (size > 1 || !launcher || launcher->size == 1) return;
  std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> version{};
  int length = 0;
  MPI_Get_library_version(version.data(), &length);
  std::replace(version.begin(), version.end(), '\t', ' ');
  const std::string_view library = version.data();
  throw Mismatch(text("launcher and MPI library do not match: ", launcher->name, " started ", launcher->size,
                      " ranks, but ", library.substr(0, library.find_first_of(",\n")),
                      " sees a world of one. Use the mpiexec of the MPI that this program was linked with."));
}

/// Starts MPI unless somebody has, and returns whether it did.
inline bool start_mpi() {
  if (mpi_finalized()) {
    throw Error(
        "MPI has been finalized and cannot start again. Keep one gradwire::Mpi for the whole program.");
  }
  if (mpi_running()) return false;
  int granted = 0;
  check_mpi(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &granted), "MPI_Init_thread");
  return true;
}

}  // namespace gradwire::detail
