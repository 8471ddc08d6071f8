#pragma once

// Includes the doors that the GRADWIRE_WITH_ macros ask for.

#if defined(GRADWIRE_WITH_NCCL) && !defined(GRADWIRE_WITH_CUDA)
#define GRADWIRE_WITH_CUDA 1
#endif

#include "gradwire/gradwire.hpp"
#ifdef GRADWIRE_WITH_TCP
#include "gradwire/tcp.hpp"
#endif
#ifdef GRADWIRE_WITH_MPI
#include "gradwire/mpi.hpp"
#endif
#ifdef GRADWIRE_WITH_IO
#include "gradwire/io.hpp"
#endif
#ifdef GRADWIRE_WITH_CUDA
#include "gradwire/cuda.cuh"
#endif
#ifdef GRADWIRE_WITH_NCCL
#include "gradwire/nccl.cuh"
#endif

// The device is chosen at run time, so Muon needs the matrix product of each.
#ifdef GRADWIRE_WITH_MUON
#include "gradwire/device/cblas.hpp"
#ifdef GRADWIRE_WITH_CUDA
#include "gradwire/device/cuda/cublas.cuh"
#endif
#include "gradwire/muon.hpp"
#endif
