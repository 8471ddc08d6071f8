// NOLINTBEGIN(bugprone-suspicious-include): for the host's compiler
#include "../../../examples/common/gpus.cu"
#include "../../../examples/train/gpu.cu"
// NOLINTEND(bugprone-suspicious-include)
