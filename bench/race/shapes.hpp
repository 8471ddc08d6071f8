#pragma once

// The shapes of the models that are raced.

#include <cstddef>
#include <gradwire/core/shape.hpp>
#include <stdexcept>
#include <string>
#include <vector>

namespace race {

using Shapes = std::vector<gradwire::Shape>;

/// `tensors` equal matrices of 1000 columns, with `count` weights in all.
inline Shapes matrices(std::size_t count, std::size_t tensors = 1) {
  return Shapes(tensors, {count / tensors / 1000, 1000});
}

/// 161 tensors with 25.6M weights (He et al., 2016).
inline Shapes resnet50() {
  Shapes shapes;
  const auto convolution = [&](int out, int in, int side) {
    shapes.insert(shapes.end(), {{out, in, side, side}, {out}, {out}});
  };
  convolution(64, 3, 7);
  int in = 64, width = 64;
  for (const int blocks : {3, 4, 6, 3}) {
    for (int block = 0; block < blocks; ++block, in = 4 * width) {
      convolution(width, in, 1);
      convolution(width, width, 3);
      convolution(4 * width, width, 1);
      if (block == 0) convolution(4 * width, in, 1);
    }
    width *= 2;
  }
  shapes.insert(shapes.end(), {{1000, in}, {1000}});
  return shapes;
}

/// 148 tensors with 124M weights (Radford et al., 2019).
inline Shapes gpt2() {
  constexpr int width = 768;
  Shapes shapes{{50257, width}, {1024, width}};
  const auto linear = [&](int out, int in) { shapes.insert(shapes.end(), {{out, in}, {out}}); };
  const auto norm = [&] { shapes.insert(shapes.end(), {{width}, {width}}); };
  for (int layer = 0; layer < 12; ++layer) {
    norm();
    linear(3 * width, width);
    linear(width, width);
    norm();
    linear(4 * width, width);
    linear(width, 4 * width);
  }
  norm();
  return shapes;
}

inline Shapes shapes_named(const std::string& name) {
  if (name == "25x1M") return matrices(25'000'000, 25);
  if (name == "resnet50") return resnet50();
  if (name == "gpt2") return gpt2();
  if (name == "small") return {{96, 784}, {96}, {96, 96}, {96}, {10, 96}, {10}};
  throw std::runtime_error("there is no model " + name + ". Use 25x1M, resnet50, gpt2 or small.");
}

}  // namespace race
