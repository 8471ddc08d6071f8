#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <span>
#include <tuple>
#include <utility>

#include "gradwire/device/arithmetic.hpp"
#include "gradwire/device/matrix.hpp"
#include "gradwire/optim/adam.hpp"

namespace gradwire {
namespace detail {

/// Advances the momentum, and replaces the gradient with the direction that is to be orthogonalized.
template <Real T>
struct MuonMomentum {
  T beta;
  bool nesterov;

  template <Value V>
  GRADWIRE_INLINE void operator()(V& gradient, V& momentum) const {
    momentum = beta * momentum + (1 - beta) * gradient;
    gradient = nesterov ? (1 - beta) * gradient + beta * momentum : momentum;
  }
};

template <Real T>
struct FindInverseNorm {
  const double* squares;
  double least;
  T* inverse;

  GRADWIRE_INLINE void operator()() const { *inverse = static_cast<T>(1 / max(sqrt(*squares), least)); }
};

template <Real T>
struct ScaleBy {
  const T* factor;  ///< In the device's memory.

  template <Value V>
  GRADWIRE_INLINE void operator()(V& x) const {
    x *= *factor;
  }
};

template <Real T>
struct AddToDiagonal {
  T* matrix;
  std::size_t side;
  T term;

  GRADWIRE_INLINE void operator()(std::size_t i) const { matrix[i * (side + 1)] += term; }
};

/// Divides `x` by its Frobenius norm, or by `least` if that is larger. It does not wait for a GPU.
template <Device D, Real T>
void normalize(D& device, std::span<T> x, double least) {
  const auto squares = device.template scratch<double>(1);
  const auto inverse = device.template scratch<T>(1);
  device.zero(std::as_writable_bytes(squares.span()));
  accumulate_squares(device, squares.span().data(), read_only(x));
  device.once(FindInverseNorm<T>{squares.span().data(), least, inverse.span().data()});
  device.template for_each<T>(ScaleBy<T>{inverse.span().data()}, x);
}

/// The Newton-Schulz iteration X = (a + b A + c A A) X with A = X Xᵀ, which moves all singular values of X
/// toward 1. A tall X is taken transposed, so that A has the shorter side. Returns whichever of `x` and
/// `spare` holds the result.
///
/// Where X is much longer than it is wide, up to three iterations in a row work on A alone: with B for the
/// bracket, the next A is B A B, and X is multiplied once by the product of the Bs. More in a row would
/// magnify the rounding of A too much, as would a GPU's TF32.
template <Device D, Real T>
Matrix<T> newton_schulz(D& device, Matrix<T> x, Matrix<T> spare, const std::array<float, 3>& coefficients,
                        int iterations) {
  const bool tall = x.rows > x.columns;
  const std::size_t side = std::min(x.rows, x.columns), area = side * side;
  const int in_a_row = std::same_as<D, Host> && 2 * std::max(x.rows, x.columns) > 3 * side ? 3 : 1;
  const auto room = device.template scratch<T>((in_a_row == 1 ? 2 : 4) * area);
  const auto square = [&](std::size_t i) {
    return Matrix<T>{room.span().data() + std::min(i * area, room.span().size()), side, side};
  };
  Matrix<T> gram = square(0), bracket = square(1), product = square(2), between = square(3);
  // All square matrices here are polynomials in A, so their products are symmetric too.
  const auto square_product = [&](auto... arguments) {
    if constexpr (std::same_as<D, Host>) {
      multiply_symmetric(device, arguments...);
    } else {
      multiply(device, arguments...);
    }
  };
  while (iterations > 0) {
    tall ? square_product(x.t(), x, gram) : square_product(x, x.t(), gram);
    const int count = (iterations - 1) % in_a_row + 1;
    for (int i = 0; i < count; ++i) {
      if (i > 0) {
        square_product(bracket, gram, between);
        square_product(between, bracket, gram);
        if (i == 1) std::swap(product, bracket);
      }
      convert<T>(device, gram.values(), bracket.values());
      square_product(gram, gram, bracket, T{coefficients[2]}, T{coefficients[1]});
      device.for_indices(side, AddToDiagonal<T>{bracket.data, side, coefficients[0]});
      if (i == 0) continue;
      square_product(bracket, product, between);
      std::swap(product, between);
    }
    const Matrix<T> all = count == 1 ? bracket : product;
    tall ? multiply(device, x, all.t(), spare) : multiply(device, all, x, spare);
    std::swap(x, spare);
    iterations -= count;
  }
  return x;
}

}  // namespace detail

/// Muon (Jordan et al., 2024), with the settings of torch.optim.Muon: each hidden matrix steps along its
/// momentum, with all singular values brought near 1. Vectors, embeddings and heads get AdamW, at the same
/// rate and decay.
struct Muon {
  /// The factor on the rate of a matrix with R rows and C columns.
  enum class AdjustLr : std::uint8_t {
    original,        ///< √max(1, R / C)
    match_rms_adamw  ///< 0.2 √max(R, C), which makes steps about as large as AdamW's (Liu et al., 2025)
  };

  /// It has no rate of its own, so that one schedule drives both.
  struct NestedAdamW {
    float lr_scale = 1;
    std::array<float, 2> betas{0.9f, 0.95f};
    float eps = 1e-8f;
  };

  float lr = 1e-3f;
  float weight_decay = 0.1f;
  float momentum = 0.95f;
  bool nesterov = true;
  std::array<float, 3> ns_coefficients{3.4445f, -4.775f, 2.0315f};
  float eps = 1e-7f;
  int ns_steps = 5;
  AdjustLr adjust_lr_fn = AdjustLr::original;
  NestedAdamW adamw{};

  static constexpr std::array state{"momentum"};
  auto settings() {
    return std::tie(nesterov, ns_coefficients[0], ns_coefficients[1], ns_coefficients[2], eps, ns_steps,
                    adjust_lr_fn, adamw.lr_scale, adamw.betas[0], adamw.betas[1], adamw.eps);
  }

  void validate() const {
    detail::require_not_negative("Muon's weight_decay", weight_decay);
    detail::require_fraction("Muon's momentum", momentum);
    detail::require_positive("Muon's eps", eps);
    detail::require_not_negative("Muon's adamw.lr_scale", adamw.lr_scale);
    if (ns_steps < 0 || ns_steps > 99)
      throw InvalidArgument(detail::text("Muon's ns_steps is ", ns_steps, ". It must be from 0 to 99."));
    if (!std::ranges::all_of(ns_coefficients, [](float c) { return detail::is_finite(c); }))
      throw InvalidArgument("Muon's ns_coefficients must be finite.");
  }

  [[nodiscard]] AdamW others() const { return {lr * adamw.lr_scale, adamw.betas, adamw.eps, weight_decay}; }

  template <Device D, Real T>
  void update_matrix(D& device, const Step& step, Matrix<T> weights, Matrix<T> gradient,
                     Matrix<T> velocity) const {
    device.template for_each<T>(detail::MuonMomentum<T>{step.has_momentum ? 0 : momentum, nesterov},
                                gradient.values(), velocity.values());
    detail::normalize(device, gradient.values(), eps);
    const auto spare = device.template scratch<T>(weights.values().size());
    const Matrix<T> direction = detail::newton_schulz(
        device, gradient, {spare.span().data(), weights.rows, weights.columns}, ns_coefficients, ns_steps);
    const auto rows = static_cast<double>(weights.rows), columns = static_cast<double>(weights.columns);
    const double adjustment = adjust_lr_fn == AdjustLr::original ? std::sqrt(std::max(1.0, rows / columns))
                                                                 : 0.2 * std::sqrt(std::max(rows, columns));
    const double rate = step.lr;
    device.template for_each<T>(
        detail::Blend<T>{static_cast<T>(1 - rate * double{weight_decay}), static_cast<T>(-rate * adjustment)},
        detail::read_only(direction.values()), weights.values());
  }
};

}  // namespace gradwire
