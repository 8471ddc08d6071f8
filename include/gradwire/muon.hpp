#pragma once

// The door to BLAS: `multiply`, and with it `Muon`. It needs a CBLAS, or under nvcc cuBLAS.

#if defined(__CUDACC__)
#include "gradwire/cuda.cuh"
#include "gradwire/device/cuda/cublas.cuh"
#else
#include "gradwire/device/cblas.hpp"
#endif
#include "gradwire/gradwire.hpp"
#include "gradwire/optim/muon.hpp"
