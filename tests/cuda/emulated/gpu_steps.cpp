#include "../../../bench/gpu_steps.cu"  // NOLINT(bugprone-suspicious-include): for the host's compiler
