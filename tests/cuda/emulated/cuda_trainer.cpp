#include "../../../examples/cuda_trainer.cu"  // NOLINT(bugprone-suspicious-include): for the host's compiler
