#pragma once

// All that the rest of a program knows of GPUs. gpus.cu has it, or else no_gpu.cpp refuses.

#include <gradwire/comm/launcher.hpp>

#include "job.hpp"

namespace gradwire {
class Cuda;
}

namespace train {

/// Throws where there is none.
int count_gpus();

/// One rank of `world`, on a GPU.
void run_on_gpu(const Job& job, gradwire::AnyBackend& world);

/// The same for a process of torchrun or srun, where NCCL is the only backend.
void run_on_gpu(const Job& job, const gradwire::Launcher& launcher);

/// The program's own part of those two, in its gpu.cu.
void work_on_gpu(const Job& job, gradwire::AnyBackend& world, const gradwire::Cuda& gpu);

}  // namespace train
