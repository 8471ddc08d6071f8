#pragma once

#include <cstddef>
#include <span>
#include <utility>

#include "gradwire/compress/codec.hpp"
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

/// Prepares what a codec sees: `out = factor * gradient + residual`, where an empty residual stands for
/// zeros. Selection or rounding could hide an inf or a NaN, so those are counted in `faults`, in the device's
/// memory, and become zeros, with which the step can run to its verdict. So do subnormals, as which a
/// residual that decays would end.
template <Real T, Device D>
void weigh(const D& device, std::span<T> gradient, float factor, std::span<const float> residual,
           std::span<float> out, double* faults) {
  const FlushToZero guard;
  std::span<const float> values = out;
  if constexpr (std::same_as<T, float>) {
    values = gradient;
  } else {
    convert<T>(device, gradient, out, static_cast<T>(std::exchange(factor, 1)));
  }
  residual.empty() ? device.accumulate(faults, Weigh{factor}, values, out)
                   : device.accumulate(faults, Weigh{factor}, values, residual, out);
}

/// Momentum correction (Lin et al., 2018): the velocity takes the place of the gradient.
template <Real T>
struct CorrectMomentum {
  T factor, momentum;
  bool nesterov;

  template <Value V>
  GRADWIRE_INLINE void operator()(V& gradient, const V& velocity, V& next_velocity) const {
    const V weighed = factor * gradient;
    next_velocity = momentum * velocity + weighed;
    gradient = nesterov ? momentum * next_velocity + weighed : next_velocity;
  }
};

/// Values that one step carries over to the next. A step writes the next ones beside the current ones, and
/// only `commit` makes them count, so a step that is not applied changes nothing. They start at zero.
class Carry {
 public:
  Carry() = default;

  template <Device D>
  Carry(const D& device, std::size_t count)
      : current_(zeros<float>(device, count)), next_(device.template allocate<float>(count)) {}

  [[nodiscard]] bool enabled() const { return !current_.empty(); }
  [[nodiscard]] std::span<float> current() const { return current_.span(); }
  [[nodiscard]] std::span<float> next() const { return next_.span(); }

  /// Carries a range over as it is.
  template <Device D>
  void keep(const D& device, Range range) const {
    convert<float>(device, range.of(current()), range.of(next()));
  }

  /// Takes back all but a share of what this step has changed.
  template <Device D>
  void admit(const D& device, double share) const {
    if (!enabled() || share >= 1) return;
    const FlushToZero guard;
    device.for_each(Blend<float>{static_cast<float>(share), static_cast<float>(1 - share)},
                    read_only(current()), next());
  }

  void commit() { std::swap(current_, next_); }

 private:
  Buffer<float> current_;
  Buffer<float> next_;
};

/// Puts `factor` times the gradient through the momentum, in a range of the values that `velocity` is for.
template <Real T, Device D>
void correct_momentum(const D& device, std::span<T> gradient, T factor, const Correction& correction,
                      const Carry& velocity, Range range) {
  const FlushToZero guard;
  device.template for_each<T>(CorrectMomentum<T>{factor, correction.momentum, correction.nesterov},
                              range.of(gradient), read_only(range.of(velocity.current())),
                              range.of(velocity.next()));
}

/// What a run of values remembers, in the units of an unscaled gradient. Each part may be absent.
struct Feedback {
  Carry residual;  ///< What the codec has dropped so far (Seide et al., 2014).
  Carry velocity;  ///< Of `Dgc`.
  Carry basis;     ///< Of `PowerSgd`.

  /// The step has been applied, as if the gradients had been `admitted` times as large.
  template <Device D>
  void commit(const D& device, double admitted) {
    residual.admit(device, admitted);
    velocity.admit(device, admitted);
    residual.commit();
    velocity.commit();
    basis.commit();
  }
};

}  // namespace gradwire::detail
