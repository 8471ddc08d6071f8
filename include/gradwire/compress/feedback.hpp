#pragma once

#include <cstddef>
#include <span>
#include <utility>

#include "gradwire/core/range.hpp"
#include "gradwire/device/arithmetic.hpp"

namespace gradwire::detail {

// These return magnitudes, whose sum is a first test that all results are finite.

struct Weigh {
  float factor;

  template <Value V>
  GRADWIRE_INLINE V operator()(const V& gradient, V& out) const {
    out = factor * gradient;
    return abs(out);
  }
  template <Value V>
  GRADWIRE_INLINE V operator()(const V& gradient, const V& residual, V& out) const {
    out = factor * gradient + residual;
    return abs(out);
  }
};

/// Prepares what a codec sees: `out = factor * gradient + residual`, where an empty gradient or residual
/// stands for zeros. Returns whether all of it is finite, since selection or rounding could hide a NaN.
template <Real T, Device D>
bool weigh(const D& device, View gradient, float factor, std::span<const float> residual,
           std::span<float> out) {
  if (gradient.empty()) {
    residual.empty() ? device.zero(std::as_writable_bytes(out)) : convert<float>(device, residual, out);
    return true;
  }
  std::span<const float> values = out;
  if (gradient.holds<float>()) {
    values = gradient.as<float>();
  } else {
    visit_tensor<T>(gradient, [&](auto stored) { convert<T>(device, stored, out, static_cast<T>(factor)); });
    factor = 1;
  }
  const double magnitudes = residual.empty() ? device.sum(Weigh{factor}, values, out)
                                             : device.sum(Weigh{factor}, values, residual, out);
  return is_finite(magnitudes) || is_finite(sum_of_squares(device, read_only(out)));
}

/// Error feedback (Seide et al., 2014) for one run of values: what a codec has dropped so far, in the units
/// of an unscaled gradient. A step writes the next residual beside the current one, and only `commit` makes
/// it count, so a step that is not applied changes nothing.
class Feedback {
 public:
  Feedback() = default;

  template <Device D>
  Feedback(const D& device, std::size_t count)
      : current_(zeros<float>(device, count)), next_(device.template allocate<float>(count)) {}

  [[nodiscard]] bool enabled() const { return !current_.empty(); }
  [[nodiscard]] std::span<float> current() const { return current_.span(); }
  [[nodiscard]] std::span<float> next() const { return next_.span(); }

  /// Carries a range over as it is.
  template <Device D>
  void keep(const D& device, Range range) const {
    convert<float>(device, range.of(current()), range.of(next()));
  }

  void commit() { std::swap(current_, next_); }

 private:
  Buffer<float> current_;
  Buffer<float> next_;
};

}  // namespace gradwire::detail
