#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "job.hpp"

namespace train {

/// The threads of BLAS and LibTorch: OMP_NUM_THREADS, or else this rank's share of its host's cores.
int cores_of_rank(const gradwire::AnyBackend& world);

/// Reads the data.
using MakeJob = std::function<std::unique_ptr<Job>(const Settings&)>;

/// A program's `main`: it starts the ranks of a job, as threads or as the processes of a launcher, and
/// returns the exit status. `parse` returns one if there is nothing to start.
int run_program(const std::string& name, const std::function<std::optional<int>(Settings&)>& parse,
                const MakeJob& make_job);

}  // namespace train
