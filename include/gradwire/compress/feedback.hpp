#pragma once

#include <cstddef>
#include <span>
#include <utility>

#include "gradwire/compress/optional_calls.hpp"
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
template <Floating E, Device D>
void weigh(const D& device, std::span<E> gradient, float factor, std::span<const float> residual,
           std::span<float> out, double* faults) {
  const FlushToZero guard;
  const auto values = [&] {
    if constexpr (std::same_as<std::remove_const_t<E>, double>) {
      convert<double>(device, gradient, out, std::exchange(factor, 1.0f));
      return read_only(out);
    } else {
      return read_only(gradient);
    }
  }();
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

struct ZeroAt {
  const std::uint32_t* indices;
  float* values;

  GRADWIRE_INLINE void operator()(std::size_t i) const { values[indices[i]] = 0; }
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

/// What a run of values remembers, in the units of an unscaled gradient. Each part may be absent.
struct Feedback {
  Carry residual;  ///< What the codec has dropped so far (Seide et al., 2014).
  Carry velocity;  ///< Under `correction`.
  Carry basis;     ///< The last factors of a `MatrixCodec`.
  MomentumCorrection correction{};
  bool masks = true;  ///< False leaves the velocity of what is sent.
  float residual_decay = 1;

  [[nodiscard]] bool enabled() const { return residual.enabled() || velocity.enabled(); }

  /// Replaces `gradient`, which is for `range`, by the velocity after `factor` times that gradient.
  template <Real T, Device D>
  void add_momentum(const D& device, std::span<T> gradient, T factor, Range range) const {
    const FlushToZero guard;
    device.template for_each<T>(CorrectMomentum<T>{factor, correction.value(), correction.nesterov}, gradient,
                                read_only(range.of(velocity.current())), range.of(velocity.next()));
  }

  /// Writes what the codec is to see of `range` to `out`: `factor` times the gradient, through the momentum,
  /// plus the residual. See `weigh`.
  template <Real T, Device D>
  void prepare(const D& device, View gradient, float factor, Range range, std::span<float> out,
               double* faults) const {
    const std::span<const float> carried =
        residual.enabled() ? range.of(residual.current()) : std::span<float>();
    const auto weigh_all = [&](auto values) {
      weigh(device, values, factor, velocity.enabled() ? std::span<const float>() : carried, out, faults);
    };
    gradient.holds<float>() ? weigh_all(gradient.as<float>()) : visit_tensor<T>(gradient, weigh_all);
    if (!velocity.enabled()) return;
    add_momentum(device, out, 1.0f, range);
    weigh(device, out, 1, carried, out, faults);
  }

  /// After `range` has been encoded from the next residual: leaves there what `message` does not carry. What
  /// has been selected loses its velocity, which would be stale by the time it is selected again.
  template <class C, Device D>
  void subtract(D& device, const C& codec, std::span<const std::byte> message, Range range) const {
    if (residual.enabled()) codec.decode_add(device, message, -1, range.of(residual.next()));
    if (!velocity.enabled() || !masks) return;
    const auto kept = device.template scratch<float>(most_kept(codec, range.size()));
    const auto indices = device.template scratch<std::uint32_t>(kept.span().size());
    device.for_indices(unpack(device, codec, message, range.size(), indices.span(), kept.span()),
                       ZeroAt{indices.span().data(), range.of(velocity.next()).data()});
  }

  /// A tensor that is not updated keeps its residual and its velocity as they were.
  template <Device D>
  void hold_back(const D& device, Range range) const {
    for (const Carry* carry : {&residual, &velocity}) {
      if (range.end <= carry->current().size()) carry->keep(device, range);
    }
  }

  /// The step has been applied, as if the gradients had been `admitted` times as large.
  template <Device D>
  void commit(const D& device, double admitted) {
    residual.admit(device, admitted);
    velocity.admit(device, admitted);
    residual.commit();
    velocity.commit();
    basis.commit();
  }

  /// After `commit`, for a tensor that took part in the step.
  template <Device D>
  void decay(const D& device, Range range) const {
    if (residual_decay == 1 || range.end > residual.current().size()) return;
    const FlushToZero guard;
    convert<float>(device, range.of(residual.current()), range.of(residual.current()), residual_decay);
  }
};

}  // namespace gradwire::detail
