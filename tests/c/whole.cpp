// The implementation of gradwire.h with every part, and CUDA on the emulator.

#include <cublas_v2.h>

/// Muon in double refers to this, which the emulator lacks. A test that came here would fail.
template <class... Arguments>
cublasStatus_t cublasDgemm(Arguments... /*arguments*/) {  // NOLINT(readability-identifier-naming)
  return CUBLAS_STATUS_INVALID_VALUE;
}

#define GRADWIRE_IMPLEMENTATION
#define GRADWIRE_WITH_TCP
#define GRADWIRE_WITH_IO
#define GRADWIRE_WITH_MUON
#define GRADWIRE_WITH_DOUBLE
#define GRADWIRE_WITH_NCCL
#include <gradwire/gradwire.h>
