// In place of Eigen, which a machine with a GPU may lack.

#include "multiply.hpp"

void train::add_product(const Matrix& a, const Matrix& b, float* sum) {
  const auto at = [](const Matrix& m, std::size_t i, std::size_t j) {
    return m.data[m.flipped ? j * m.columns + i : i * m.columns + j];
  };
  for (std::size_t i = 0; i < a.height() * b.width(); ++i) {
    for (std::size_t k = 0; k < a.width(); ++k) sum[i] += at(a, i / b.width(), k) * at(b, k, i % b.width());
  }
}
