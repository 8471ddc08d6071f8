#pragma once

#include <cstddef>
#include <gradwire/core/buffer.hpp>
#include <span>

#include "multiply.hpp"

namespace train {

/// Floats in an engine's memory, in NCHW order. Of a layer's weight, `count` is the number of outputs.
struct Array {
  std::size_t count = 1, channels = 1, height = 1, width = 1;
  float* data = nullptr;

  [[nodiscard]] std::size_t plane() const { return height * width; }
  [[nodiscard]] std::size_t row() const { return channels * plane(); }
  [[nodiscard]] std::size_t size() const { return count * row(); }
  [[nodiscard]] std::span<float> span() const { return {data, size()}; }
  [[nodiscard]] std::span<const float> view() const { return span(); }
  [[nodiscard]] Matrix matrix() const { return {data, count, row()}; }
};

/// Convolutions are 3 x 3 and keep the size of an image. Pooling takes the largest of each 2 x 2.
inline constexpr std::size_t filter_side = 3, padding = 1, pool_side = 2;

/// The arithmetic of a network, on the host or on a GPU. Each call sets its last argument.
class Engine {
 public:
  virtual ~Engine() = default;

  virtual gradwire::Buffer<float> allocate(std::size_t count) = 0;
  virtual void upload(std::span<const float> from, Array to) = 0;
  virtual void download(Array from, std::span<float> to) = 0;

  /// `from` where `gate` is above zero, and zero elsewhere.
  virtual void let_through(Array gate, Array from, Array to) = 0;
  virtual void multiply_elements(Array a, Array b, Array product) = 0;
  virtual void multiply(Matrix a, Matrix b, Array product) = 0;

  virtual void add_bias(Array bias, Array out) = 0;
  virtual void bias_gradient(Array delta, Array gradient) = 0;

  virtual void convolve(Array in, Array filter, Array out) = 0;
  virtual void filter_gradient(Array in, Array delta, Array gradient) = 0;
  virtual void convolve_back(Array filter, Array delta, Array in_delta) = 0;

  virtual void pool(Array in, Array out) = 0;
  virtual void pool_back(Array in, Array out, Array delta, Array in_delta) = 0;
};

}  // namespace train
