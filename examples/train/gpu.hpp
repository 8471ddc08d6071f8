#pragma once

// All that the rest of the program knows of GPUs. gpu.cu has it, or else no_gpu.cpp refuses.

#include <gradwire/comm/launcher.hpp>

#include "job.hpp"

namespace train {

/// Throws where there is none.
int count_gpus();

/// One rank of `world`, on a GPU.
void run_on_gpu(const Job& job, gradwire::AnyBackend& world);

/// The same for a process of torchrun or srun, where NCCL is the only backend.
void run_on_gpu(const Job& job, const gradwire::Launcher& launcher);

}  // namespace train
