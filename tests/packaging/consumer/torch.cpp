// Prints the number of weights that gradwire finds in a module of LibTorch.

#include <torch/nn/modules/linear.h>

#include <gradwire/torch.hpp>
#include <iostream>

int main() try {
  const torch::nn::Linear layer(2, 3);
  std::cout << gradwire::parameters(*layer.ptr()).tensors()[0].weights.size() << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
