#include "../../../bench/perf/gpu.cu"  // NOLINT(bugprone-suspicious-include): for the host's compiler
