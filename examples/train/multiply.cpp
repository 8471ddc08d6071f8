#include "multiply.hpp"

#include <Eigen/Core>

namespace train {

/// Eigen is column-major, so it sees each matrix transposed, and multiplies them in the other order.
void add_product(const Matrix& a, const Matrix& b, float* sum) {  // NOLINT(readability-non-const-parameter)
  const auto index = [](std::size_t extent) { return static_cast<Eigen::Index>(extent); };
  const Eigen::Map<const Eigen::MatrixXf> right(a.data, index(a.columns), index(a.rows));
  const Eigen::Map<const Eigen::MatrixXf> left(b.data, index(b.columns), index(b.rows));
  Eigen::Map<Eigen::MatrixXf> out(sum, index(b.width()), index(a.height()));
  const auto times_right = [&](const auto& first) {
    if (a.flipped) {
      out.noalias() += first * right.transpose();
    } else {
      out.noalias() += first * right;
    }
  };
  b.flipped ? times_right(left.transpose()) : times_right(left);
}

}  // namespace train
