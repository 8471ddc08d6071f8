#include "../../../examples/cuda17_trainer/trainer.cu"  // NOLINT(bugprone-suspicious-include)
