#include <stdexcept>

#include "bench.hpp"

void perf::run_on_gpu(const Settings& /*settings*/, gw::AnyBackend& /*world*/, const Work& /*work*/) {
  throw std::runtime_error("this program was built without CUDA. Install nvcc and NCCL, and build it again.");
}
