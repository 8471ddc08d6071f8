#pragma once

#include <cstddef>
#include <span>
#include <utility>

#include "gradwire/core/range.hpp"
#include "gradwire/device/arithmetic.hpp"

namespace gradwire::detail {

/// Returns 1 where the result is not finite, and writes a zero in its place.
struct Weigh {
  float factor;

  template <Value V>
  GRADWIRE_INLINE V operator()(const V& gradient, V& out) const {
    return keep_finite<V>(factor * gradient, out);
  }
  template <Value V>
  GRADWIRE_INLINE V operator()(const V& gradient, const V& residual, V& out) const {
    return keep_finite<V>(factor * gradient + residual, out);
  }

 private:
  template <Value V>
  GRADWIRE_INLINE static V keep_finite(const V& x, V& out) {
    const auto faulty = (to_bits(x) & infinity_bits) == infinity_bits;
    out = select(faulty, V(0), x);
    return select(faulty, V(1), V(0));
  }
};

/// Prepares what a codec sees: `out = factor * gradient + residual`, where an empty gradient or residual
/// stands for zeros. Selection or rounding could hide an inf or a NaN, so those are counted in `faults`, in
/// the device's memory, and become zeros, with which the step can run to its verdict.
template <Real T, Device D>
void weigh(const D& device, View gradient, float factor, std::span<const float> residual,
           std::span<float> out, double* faults) {
  if (gradient.empty()) {
    return residual.empty() ? device.zero(std::as_writable_bytes(out))
                            : convert<float>(device, residual, out);
  }
  std::span<const float> values = out;
  if (gradient.holds<float>()) {
    values = gradient.as<float>();
  } else {
    visit_tensor<T>(gradient, [&](auto stored) { convert<T>(device, stored, out, static_cast<T>(factor)); });
    factor = 1;
  }
  residual.empty() ? device.accumulate(faults, Weigh{factor}, values, out)
                   : device.accumulate(faults, Weigh{factor}, values, residual, out);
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
