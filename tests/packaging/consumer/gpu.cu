// Calls into CUDA and NCCL, neither of which needs a GPU for this.

#include <gradwire/nccl.cuh>
#include <iostream>

int main() {
  int version = 0;
  ncclGetVersion(&version);
  std::cout << (gradwire::gpu_count() >= 0 && version > 0 ? 6 : 0) << '\n';
}
