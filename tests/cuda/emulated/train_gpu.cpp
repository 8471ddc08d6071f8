#include "../../../examples/train/gpu.cu"  // NOLINT(bugprone-suspicious-include): for the host's compiler
