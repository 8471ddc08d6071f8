#include <stdexcept>

#include "gpu.hpp"

namespace train {
namespace {

[[noreturn]] void refuse() {
  throw std::runtime_error(
      "this program was built without CUDA. Install nvcc, NCCL and cuDNN, and for gradwire-lm a CUDA "
      "build of LibTorch, and build it again.");
}

}  // namespace

int count_gpus() { refuse(); }
void run_on_gpu(const Job& /*job*/, gradwire::AnyBackend& /*world*/) { refuse(); }
void run_on_gpu(const Job& /*job*/, const gradwire::Launcher& /*launcher*/) { refuse(); }

}  // namespace train
