#pragma once

// The door to CUDA: include this in a file that nvcc compiles. nccl.cuh adds the NCCL backend.

#include "gradwire/comm/cuda/staged.cuh"
#include "gradwire/device/cuda.cuh"
#include "gradwire/gradwire.hpp"
