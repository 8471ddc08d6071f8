#pragma once

#include <cstddef>

namespace train {

/// `rows` by `columns` floats in row-major order, or the transpose of that.
struct Matrix {
  const float* data;
  std::size_t rows, columns;
  bool flipped = false;

  [[nodiscard]] Matrix transposed() const { return {data, rows, columns, !flipped}; }
  [[nodiscard]] std::size_t height() const { return flipped ? columns : rows; }
  [[nodiscard]] std::size_t width() const { return flipped ? rows : columns; }
};

/// `sum += a b` on the host, where `sum` is row-major.
void add_product(const Matrix& a, const Matrix& b, float* sum);

}  // namespace train
