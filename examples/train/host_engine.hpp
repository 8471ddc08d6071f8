#pragma once

#include "device_engine.hpp"

namespace train {

/// A convolution is a matrix product with each image's patches.
class HostEngine final : public DeviceEngine<gradwire::Host> {
 public:
  HostEngine() : DeviceEngine({}) {}

  void multiply(Matrix a, Matrix b, Array product) override;
  void add_bias(Array bias, Array out) override;
  void bias_gradient(Array delta, Array gradient) override;
  void convolve(Array in, Array filter, Array out) override;
  void filter_gradient(Array in, Array delta, Array gradient) override;
  void convolve_back(Array filter, Array delta, Array in_delta) override;
  void pool(Array in, Array out) override;
  void pool_back(Array in, Array out, Array delta, Array in_delta) override;
};

}  // namespace train
