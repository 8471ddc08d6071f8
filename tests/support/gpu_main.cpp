#define DOCTEST_CONFIG_IMPLEMENT
#include <cuda_runtime.h>
#include <doctest/doctest.h>

#include <iostream>

int main(int argc, char** argv) {
  int count = 0;
  if (const cudaError_t result = cudaGetDeviceCount(&count); result != cudaSuccess) {
    std::cout << "skipped: there is no GPU: " << cudaGetErrorString(result) << '\n';
    return 77;
  }
  return doctest::Context(argc, argv).run();
}
