// NOLINTBEGIN(bugprone-suspicious-include): for the host's compiler
#include "../../../examples/cuda17_trainer/parallel.cu"
#include "../../../examples/cuda17_trainer/trainer.cu"
// NOLINTEND(bugprone-suspicious-include)
