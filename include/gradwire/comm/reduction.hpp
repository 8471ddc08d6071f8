#pragma once

// How the ranks' elements become one.

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <string_view>
#include <type_traits>

#include "gradwire/core/dtype.hpp"
#include "gradwire/device/host.hpp"

namespace gradwire {

/// Integer sums wrap, and integer means round toward zero. A NaN on any rank makes the result NaN.
enum class Op : std::uint8_t { sum, mean, min, max };

namespace detail {

constexpr std::string_view name_of(Op op) {
  constexpr std::array<std::string_view, 4> names{"sum", "mean", "min", "max"};
  return names.at(static_cast<std::size_t>(op));
}

/// One rank's elements, or a partial result, and the factor with which they enter a weighted sum.
struct Term {
  const std::byte* bytes = nullptr;
  double weight = 1;
};

struct Reduction {
  /// Writes the terms, folded in their order, to `out`, which may be the memory of one of them. `ranks` is
  /// the divisor of a mean, or 1 while the result is partial.
  using Fold = void (*)(std::span<const Term> terms, int ranks, std::span<std::byte> out);

  Fold fold = nullptr;
  DType type = DType::u8;
  Op op = Op::sum;
  /// False if the element type is too narrow for a partial result, so that one rank must see all terms.
  bool in_stages = true;
  /// The terms are 16-bit floats, and the result is a float.
  bool widens = false;
  /// One per rank, or none.
  std::span<const double> weights{};

  [[nodiscard]] double weight_of(int rank) const {
    return weights.empty() ? 1 : weights[static_cast<std::size_t>(rank)];
  }
};

template <Real T>
struct WeightedSum {
  T first, second, divisor;

  template <Value V>
  GRADWIRE_INLINE void operator()(const V& a, const V& b, V& out) const {
    out = first * a + second * b;
    if (divisor != 1) out /= divisor;
  }
};

/// A plain comparison would keep a NaN or drop it, depending on its rank, so NaNs are found by their bits.
template <Real T, Op Kind>
struct Extreme {
  static constexpr std::uint64_t infinity = sizeof(T) == 4 ? infinity_bits : 0x7ff0'0000'0000'0000;

  template <Value V>
  GRADWIRE_HOST_INLINE void operator()(const V& a, const V& b, V& out) const {
    using Mask = typename V::Mask;
    const Mask better = (Kind == Op::min ? a < b : a > b) & (abs(b).template as<Mask>() <= infinity);
    out = select(better | (abs(a).template as<Mask>() > infinity), a, b);
  }
};

template <Real T, Op Kind, Floating A, Floating B, Floating Out>
void fold_pair(std::span<const A> a, std::span<const B> b, std::span<Out> out,
               [[maybe_unused]] WeightedSum<T> sum) {
  if constexpr (Kind == Op::min || Kind == Op::max) {
    map<T>(best_isa(), Extreme<T, Kind>{}, out.size(), a, b, out);
  } else {
    map<T>(best_isa(), sum, out.size(), a, b, out);
  }
}

/// More than two terms meet in a partial result that stays in the cache. For 16-bit floats that is a float,
/// so they are rounded once.
template <Floating E, Op Kind, Floating Out = E>
void fold_floats(std::span<const Term> terms, int ranks, std::span<std::byte> out) {
  using T = std::conditional_t<Real<E>, E, float>;
  const std::span<Out> results = elements_in<Out>(out);
  const std::size_t last = terms.size() - 1;
  const auto divisor = static_cast<T>(Kind == Op::mean ? ranks : 1);
  const auto weight = [&](std::size_t term) { return static_cast<T>(terms[term].weight); };
  const auto input = [&](std::size_t term, Range range) {
    return std::span(reinterpret_cast<const E*>(terms[term].bytes) + range.begin, range.size());
  };
  const Range all{0, results.size()};
  if (last == 1)
    return fold_pair<T, Kind>(input(0, all), input(1, all), results, {weight(0), weight(1), divisor});

  std::array<T, 2048> room;
  for (std::size_t i = 0; i * room.size() < results.size(); ++i) {
    const Range range = all.chunk(i, room.size());
    const std::span<T> partial(room.data(), range.size());
    const std::span<const T> so_far = partial;
    fold_pair<T, Kind>(input(0, range), input(1, range), partial, {weight(0), weight(1), 1});
    for (std::size_t term = 2; term < last; ++term) {
      fold_pair<T, Kind>(so_far, input(term, range), partial, {1, weight(term), 1});
    }
    fold_pair<T, Kind>(so_far, input(last, range), range.of(results), {1, weight(last), divisor});
  }
}

template <Op Kind, class Sum>
GRADWIRE_INLINE Sum fold_scalars(Sum a, Sum b) {
  if constexpr (Kind == Op::min) {
    return b < a ? b : a;
  } else if constexpr (Kind == Op::max) {
    return b > a ? b : a;
  } else {
    return static_cast<Sum>(a + b);
  }
}

__extension__ using Int128 = __int128;

/// A sum is unsigned, so that it wraps. A mean is summed in a type too wide to overflow.
template <Integer E, Op Kind>
using IntegerSum =
    std::conditional_t<Kind == Op::mean, std::conditional_t<sizeof(E) == 8, Int128, std::int64_t>,
                       std::conditional_t<Kind == Op::sum, std::make_unsigned_t<E>, E>>;

template <Integer E, Op Kind>
void fold_integers(std::span<const Term> terms, int ranks, std::span<std::byte> out) {
  using Sum = IntegerSum<E, Kind>;
  // Loops of a fixed length over local arrays are vectorized at -O2.
  constexpr std::size_t length = 1024 / sizeof(E);
  std::array<E, length> next{};
  std::array<Sum, length> sums{};
  for (std::size_t at = 0; at < out.size(); at += sizeof next) {
    const std::size_t bytes = std::min(sizeof next, out.size() - at);
    std::memcpy(next.data(), terms[0].bytes + at, bytes);
    for (std::size_t i = 0; i < length; ++i) sums[i] = static_cast<Sum>(+next[i]);
    for (const Term& term : terms.subspan(1)) {
      std::memcpy(next.data(), term.bytes + at, bytes);
      for (std::size_t i = 0; i < length; ++i)
        sums[i] = fold_scalars<Kind>(sums[i], static_cast<Sum>(+next[i]));
    }
    const auto divisor = static_cast<Sum>(Kind == Op::mean ? ranks : 1);
    for (std::size_t i = 0; i < length; ++i) next[i] = static_cast<E>(sums[i] / divisor);
    std::memcpy(&out[at], next.data(), bytes);
  }
}

template <Element Given, Op Kind>
Reduction reduction_of() {
  using E = canonical_t<Given>;
  if constexpr (Integer<E>) {
    return {
        .fold = &fold_integers<E, Kind>, .type = dtype_of<E>(), .op = Kind, .in_stages = Kind != Op::mean};
  } else {
    return {.fold = &fold_floats<E, Kind>, .type = dtype_of<E>(), .op = Kind, .in_stages = Real<E>};
  }
}

template <Element E>
Reduction reduction_of(Op op) {
  switch (op) {
    case Op::sum: return reduction_of<E, Op::sum>();
    case Op::mean: return reduction_of<E, Op::mean>();
    case Op::min: return reduction_of<E, Op::min>();
    case Op::max: return reduction_of<E, Op::max>();
  }
  throw InvalidArgument(text("there is no Op with the number ", static_cast<int>(op), "."));
}

/// The sum of terms of a floating `type` times their `weights`, as a `T` if it `widens`, and else in that
/// type.
template <Real T>
Reduction weighted_sum(DType type, bool widens, std::span<const double> weights) {
  Reduction sum = reduction_of<T, Op::sum>();
  if constexpr (std::same_as<T, float>) {
    const auto of_16_bits = [&]<Float16 E>(E /*type*/) {
      sum = reduction_of<E, Op::sum>();
      sum.widens = widens;
      if (widens) sum.fold = &fold_floats<E, Op::sum, float>;
    };
    if (type == DType::f16) of_16_bits(Half());
    if (type == DType::bf16) of_16_bits(BFloat16());
  }
  sum.weights = weights;
  return sum;
}

}  // namespace detail
}  // namespace gradwire
