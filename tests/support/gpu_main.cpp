#define DOCTEST_CONFIG_IMPLEMENT
#include <iostream>

#include "support/gpus.cuh"

int main(int argc, char** argv) {
  try {
    const gw::Cuda present;
  } catch (const gw::Error& error) {
    std::cout << "skipped: " << error.what() << '\n';
    return 77;
  }
  return doctest::Context(argc, argv).run();
}
