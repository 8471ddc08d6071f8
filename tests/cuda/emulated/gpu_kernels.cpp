#include "../../../bench/gpu_kernels.cu"  // NOLINT(bugprone-suspicious-include): for the host's compiler
