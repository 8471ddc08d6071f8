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
  std::size_t element_size = 1;
  /// False if the element type is too narrow for a partial result, so that one rank must see all terms.
  bool in_stages = true;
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

/// Comparisons would drop a NaN or keep it, depending on its rank. Its bits always carry it.
template <Op Kind>
struct Extreme {
  template <Value V>
  GRADWIRE_HOST_INLINE void operator()(const V& a, const V& b, V& out) const {
    const auto magnitude = abs(a).template as<typename V::Mask>();
    const auto infinity = sizeof(a.raw[0]) == 4 ? std::uint64_t{infinity_bits} : 0x7ff0'0000'0000'0000;
    out = select(magnitude > infinity, a, b);
    const auto better = Kind == Op::min ? a < b : a > b;
    out = select(better & (abs(b).template as<typename V::Mask>() <= infinity), a, out);
  }
};

/// 16-bit floats are folded in float and rounded once.
template <Floating E, Op Kind>
void fold_floats(std::span<const Term> terms, int ranks, std::span<std::byte> out) {
  using T = std::conditional_t<Real<E>, E, float>;
  const Host host;
  const auto last = terms.size() - 1;
  const auto apply = [&](std::size_t term, double weight, auto so_far, std::span<const E> next, auto result) {
    if constexpr (Kind == Op::min || Kind == Op::max) {
      host.for_each<T>(Extreme<Kind>{}, so_far, next, result);
    } else {
      const auto divisor = static_cast<T>(Kind == Op::mean && term == last ? ranks : 1);
      host.for_each<T>(WeightedSum<T>{static_cast<T>(weight), static_cast<T>(terms[term].weight), divisor},
                       so_far, next, result);
    }
  };

  const std::span<E> results = elements_in<E>(out);
  const auto input = [&](std::size_t term, Range range) {
    return std::span(reinterpret_cast<const E*>(terms[term].bytes) + range.begin, range.size());
  };
  if (last == 1)
    return apply(1, terms[0].weight, input(0, {0, results.size()}), input(1, {0, results.size()}), results);

  std::array<T, 2048> partials;  // NOLINT(cppcoreguidelines-pro-type-member-init): written before it is read
  for (std::size_t i = 0; i < ceil_div(results.size(), partials.size()); ++i) {
    const Range range = Range{0, results.size()}.chunk(i, partials.size());
    const std::span<T> partial = std::span(partials).first(range.size());
    apply(1, terms[0].weight, input(0, range), input(1, range), partial);
    for (std::size_t term = 2; term < last; ++term)
      apply(term, 1, std::span<const T>(partial), input(term, range), partial);
    apply(last, 1, std::span<const T>(partial), input(last, range), range.of(results));
  }
}

__extension__ using Int128 = __int128;

/// A mean is summed in a type so wide that it cannot overflow.
template <Integer E, Op Kind>
void fold_integers(std::span<const Term> terms, int ranks, std::span<std::byte> out) {
  using Wide = std::conditional_t<sizeof(E) == 8, Int128, std::int64_t>;
  using Sum = std::conditional_t<Kind == Op::mean, Wide,
                                 std::conditional_t<Kind == Op::sum, std::make_unsigned_t<E>, E>>;
  // Loops of a fixed length over local arrays are vectorized at -O2.
  constexpr std::size_t length = 1024 / sizeof(E);
  for (std::size_t at = 0; at < out.size(); at += length * sizeof(E)) {
    const std::size_t bytes = std::min(length * sizeof(E), out.size() - at);
    std::array<E, length> next{};
    std::array<Sum, length>
        sums;  // NOLINT(cppcoreguidelines-pro-type-member-init): written before it is read
    std::memcpy(next.data(), terms[0].bytes + at, bytes);
    for (std::size_t i = 0; i < length; ++i) sums[i] = static_cast<Sum>(+next[i]);
    for (const Term& term : terms.subspan(1)) {
      std::memcpy(next.data(), term.bytes + at, bytes);
      for (std::size_t i = 0; i < length; ++i) {
        const auto value = static_cast<Sum>(+next[i]);
        if constexpr (Kind == Op::min || Kind == Op::max) {
          sums[i] = (Kind == Op::min ? value < sums[i] : value > sums[i]) ? value : sums[i];
        } else {
          sums[i] = static_cast<Sum>(sums[i] + value);
        }
      }
    }
    for (std::size_t i = 0; i < length; ++i) {
      next[i] = static_cast<E>(Kind == Op::mean ? sums[i] / static_cast<Sum>(ranks) : sums[i]);
    }
    std::memcpy(&out[at], next.data(), bytes);
  }
}

template <Element Given, Op Kind>
Reduction reduction_of() {
  using E = canonical_t<Given>;
  if constexpr (Integer<E>) {
    return {.fold = &fold_integers<E, Kind>, .element_size = sizeof(E), .in_stages = Kind != Op::mean};
  } else {
    return {.fold = &fold_floats<E, Kind>, .element_size = sizeof(E), .in_stages = Real<E>};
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

}  // namespace detail
}  // namespace gradwire
