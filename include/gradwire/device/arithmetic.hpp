#pragma once

// Passes over tensors that every step needs, for any device.

#include <concepts>
#include <span>

#include "gradwire/core/device.hpp"
#include "gradwire/core/dtype.hpp"
#include "gradwire/device/flush_to_zero.hpp"
#include "gradwire/device/host.hpp"

namespace gradwire::detail {

/// Calls `use` with the typed span of a tensor of a `Parameters<T>`.
template <Real T, class Use>
auto visit_tensor(View tensor, const Use& use) {
  if constexpr (std::same_as<T, float>) {
    if (tensor.holds<Half>()) return use(tensor.as<Half>());
    if (tensor.holds<BFloat16>()) return use(tensor.as<BFloat16>());
  }
  return use(tensor.as<T>());
}

inline View part_of(View values, Range range) { return values.subview(range.begin, range.size()); }

template <class E>
std::span<const E> read_only(std::span<E> values) {
  return values;
}

template <Element T, Device D>
Buffer<T> zeros(const D& device, std::size_t count) {
  Buffer<T> buffer = device.template allocate<T>(count);
  device.zero(std::as_writable_bytes(buffer.span()));
  return buffer;
}

template <Real T>
struct Scale {
  T factor;

  template <Value V>
  GRADWIRE_INLINE void operator()(const V& from, V& to) const {
    to = factor * from;
  }
};

template <Real T>
struct AddScaled {
  T factor;

  template <Value V>
  GRADWIRE_INLINE void operator()(const V& value, V& sum) const {
    sum += factor * value;
  }
};

/// A weighted mean of two arrays. It stays within the range of its terms, where their sum might overflow.
template <Real T>
struct Blend {
  T old_share, new_share;

  template <Value V>
  GRADWIRE_INLINE void operator()(const V& value, V& mean) const {
    mean = old_share * mean + new_share * value;
  }
};

/// `to = factor * from`, computed in `T`. The two are the same memory or do not overlap.
template <Real T, Device D, Floating From, Floating To>
void convert(const D& device, std::span<From> from, std::span<To> to, T factor = 1) {
  if (std::same_as<std::remove_const_t<From>, To> && factor == 1) {
    device.copy(std::as_bytes(from), std::as_writable_bytes(to));
  } else {
    device.template for_each<T>(Scale<T>{factor}, read_only(from), to);
  }
}

/// Copies a tensor of a `Parameters<T>`, times `factor`, into an array of `T`.
template <Device D, Real T>
void widen(const D& device, View from, std::span<T> to, std::type_identity_t<T> factor = 1) {
  visit_tensor<T>(from, [&](auto values) { convert<T>(device, values, to, factor); });
}

/// Copies an array of `T` into a tensor of a `Parameters<T>`.
template <Device D, Real T>
void narrow(const D& device, std::span<T> from, View to) {
  visit_tensor<T>(to, [&](auto values) { convert<T>(device, from, values); });
}

struct Saturate {
  float factor, limit;

  template <Value V>
  GRADWIRE_INLINE void operator()(V& from, V& to) const {
    const V scaled = factor * from;
    to = max(min(scaled, limit), -limit);
    from = select(abs(scaled) > limit, (scaled - to) / factor, 0);
  }
};

/// Writes `factor * from` into a 16-bit tensor as far as its range goes, and leaves the excess in `from`.
template <Device D>
void narrow_saturating(const D& device, std::span<float> from, View to, float factor) {
  if (to.holds<Half>()) {
    device.for_each(Saturate{factor, 65504}, from, to.as<Half>());
  } else {
    device.for_each(Saturate{factor, 0x1.fep127f}, from, to.as<BFloat16>());
  }
}

struct Difference {
  template <Value V>
  GRADWIRE_INLINE void operator()(const V& from, const V& less, V& out) const {
    out = from - less;
  }
};

struct Square {
  template <Value V>
  GRADWIRE_INLINE V operator()(const V& x) const {
    return x * x;
  }
};

/// Not finite only if a value is not. Floats whose squares leave their range are summed again in double.
template <Real T>
double sum_of_squares(const Host& host, std::span<const T> values) {
  const FlushToZero guard;
  const double sum = host.sum<T>(Square{}, values);
  if (std::same_as<T, double> || (is_finite(sum) && sum > 0x1p-70)) return sum;
  return host.sum<double>(Square{}, values);
}

/// A device that runs ahead of the host cannot be asked to try again, so it sums in double from the start.
template <Device D, Real T>
void accumulate_squares(const D& device, double* total, std::span<const T> values) {
  if constexpr (std::same_as<D, Host>) {
    *total += sum_of_squares(device, values);
  } else {
    device.template accumulate<double>(total, Square{}, values);
  }
}

/// The same for a tensor of a `Parameters<T>`.
template <Real T, Device D>
void accumulate_squares(D& device, double* total, View values) {
  if (values.empty()) return;
  if (values.holds<T>()) return accumulate_squares(device, total, read_only(values.as<T>()));
  for_tiles_in(device, {0, values.size()}, [&](D& /*worker*/, Range tile) {
    const auto wide = device.template scratch<T>(tile.size());
    widen(device, part_of(values, tile), wide.span());
    accumulate_squares(device, total, read_only(wide.span()));
  });
}

}  // namespace gradwire::detail
