#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "gradwire/core/half.hpp"
#include "gradwire/core/math.hpp"
#include "gradwire/device/simd.hpp"

namespace gradwire {
namespace detail {

template <class N>
concept Number = std::is_arithmetic_v<N>;

}  // namespace detail

/// The value type of a formula on the host: one SIMD register of `T`, which acts like a single number.
/// Comparisons give masks for `select`.
template <detail::Arithmetic T, detail::InstructionSet Set>
struct alignas(Set::bytes) Pack {
  static constexpr std::size_t lanes = Set::bytes / sizeof(T);
  using Raw = detail::Vector<T, lanes>;
  using Mask = Pack<std::conditional_t<sizeof(T) == 4, std::uint32_t, std::uint64_t>, Set>;

  Raw raw;

  GRADWIRE_HOST_INLINE Pack() : raw{} {}
  GRADWIRE_HOST_INLINE explicit Pack(const Raw& vector) : raw(vector) {}

  template <detail::Number N>
  GRADWIRE_HOST_INLINE Pack(N number) : raw{} {
    Set::splat(static_cast<T>(number), raw);
  }

  // Not defaulted: a type with a copy constructor of its own is passed in memory under every instruction
  // set, so a formula that is not inlined still finds its arguments.
  GRADWIRE_HOST_INLINE Pack(const Pack& other) : raw(other.raw) {}  // NOLINT(modernize-use-equals-default)
  Pack& operator=(const Pack&) = default;
  ~Pack() = default;

  /// The same bits as another lane type.
  template <class Other>
  [[nodiscard]] GRADWIRE_HOST_INLINE Other as() const {
    return Other(reinterpret_cast<typename Other::Raw>(raw));
  }

#define GRADWIRE_ARITHMETIC(op)                                                \
  GRADWIRE_HOST_INLINE friend Pack operator op(const Pack& a, const Pack& b) { \
    return Pack(a.raw op b.raw);                                               \
  }                                                                            \
  GRADWIRE_HOST_INLINE Pack& operator op##=(const Pack& other) { return *this = *this op other; }
#define GRADWIRE_COMPARISON(op)                                                \
  GRADWIRE_HOST_INLINE friend Mask operator op(const Pack& a, const Pack& b) { \
    return Mask(reinterpret_cast<typename Mask::Raw>(a.raw op b.raw));         \
  }
  GRADWIRE_ARITHMETIC(+)
  GRADWIRE_ARITHMETIC(-)
  GRADWIRE_ARITHMETIC(*)
  GRADWIRE_ARITHMETIC(/)
  GRADWIRE_ARITHMETIC(&)
  GRADWIRE_ARITHMETIC(|)
  GRADWIRE_ARITHMETIC(^)
  GRADWIRE_COMPARISON(<)
  GRADWIRE_COMPARISON(<=)
  GRADWIRE_COMPARISON(>)
  GRADWIRE_COMPARISON(>=)
  GRADWIRE_COMPARISON(==)
  GRADWIRE_COMPARISON(!=)
#undef GRADWIRE_ARITHMETIC
#undef GRADWIRE_COMPARISON

  // For masks.
  GRADWIRE_HOST_INLINE friend Pack operator&&(const Pack& a, const Pack& b) { return a & b; }
  GRADWIRE_HOST_INLINE friend Pack operator||(const Pack& a, const Pack& b) { return a | b; }
  GRADWIRE_HOST_INLINE Pack operator!() const { return Pack(~raw); }

  GRADWIRE_HOST_INLINE Pack operator-() const { return Pack(-raw); }
  GRADWIRE_HOST_INLINE Pack operator<<(unsigned shift) const { return Pack(raw << shift); }
  GRADWIRE_HOST_INLINE Pack operator>>(unsigned shift) const { return Pack(raw >> shift); }
};

// The functions of core/math.hpp, for packs.

template <class T, class Set>
GRADWIRE_HOST_INLINE Pack<T, Set> select(const typename Pack<T, Set>::Mask& mask, const Pack<T, Set>& chosen,
                                         const std::type_identity_t<Pack<T, Set>>& otherwise) {
  using Mask = typename Pack<T, Set>::Mask;
  const Mask other = otherwise.template as<Mask>();
  return (other ^ (mask & (other ^ chosen.template as<Mask>()))).template as<Pack<T, Set>>();
}

template <class T, class Set>
GRADWIRE_HOST_INLINE Pack<T, Set> min(const Pack<T, Set>& a, const std::type_identity_t<Pack<T, Set>>& b) {
  return Pack<T, Set>(a.raw < b.raw ? a.raw : b.raw);
}

template <class T, class Set>
GRADWIRE_HOST_INLINE Pack<T, Set> max(const Pack<T, Set>& a, const std::type_identity_t<Pack<T, Set>>& b) {
  return Pack<T, Set>(a.raw > b.raw ? a.raw : b.raw);
}

// The same with a plain number first.

template <detail::Number N, class T, class Set>
GRADWIRE_HOST_INLINE Pack<T, Set> select(const typename Pack<T, Set>::Mask& mask, N chosen,
                                         const Pack<T, Set>& otherwise) {
  return select(mask, Pack<T, Set>(chosen), otherwise);
}

template <detail::Number N, class T, class Set>
GRADWIRE_HOST_INLINE Pack<T, Set> min(N a, const Pack<T, Set>& b) {
  return min(Pack<T, Set>(a), b);
}

template <detail::Number N, class T, class Set>
GRADWIRE_HOST_INLINE Pack<T, Set> max(N a, const Pack<T, Set>& b) {
  return max(Pack<T, Set>(a), b);
}

template <Real T, class Set>
GRADWIRE_HOST_INLINE Pack<T, Set> abs(const Pack<T, Set>& x) {
  using Mask = typename Pack<T, Set>::Mask;
  return (x.template as<Mask>() & (Mask(-1) >> 1U)).template as<Pack<T, Set>>();
}

template <Real T, class Set>
GRADWIRE_HOST_INLINE Pack<T, Set> sqrt(const Pack<T, Set>& x) {
  Pack<T, Set> root = x;
  Set::sqrt(root.raw);
  return root;
}

template <Real T, class Set>
GRADWIRE_HOST_INLINE Pack<T, Set> sign(const Pack<T, Set>& x) {
  const Pack<T, Set> one = 1;
  return select(x > 0, one, 0) - select(x < 0, one, 0);
}

template <class Set>
GRADWIRE_HOST_INLINE Pack<std::uint32_t, Set> to_bits(const Pack<float, Set>& x) {
  return x.template as<Pack<std::uint32_t, Set>>();
}

template <class Set>
GRADWIRE_HOST_INLINE Pack<float, Set> from_bits(const Pack<std::uint32_t, Set>& bits) {
  return bits.template as<Pack<float, Set>>();
}

// Both go through signed lanes, for which every instruction set has one instruction.

template <class Set>
GRADWIRE_HOST_INLINE Pack<std::uint32_t, Set> to_uint(const Pack<float, Set>& x) {
  using Signed = detail::Vector<std::int32_t, Set::bytes / 4>;
  using Result = Pack<std::uint32_t, Set>;
  return Result(reinterpret_cast<typename Result::Raw>(__builtin_convertvector(x.raw, Signed)));
}

template <class Set>
GRADWIRE_HOST_INLINE Pack<float, Set> to_float(const Pack<std::uint32_t, Set>& n) {
  using Signed = detail::Vector<std::int32_t, Set::bytes / 4>;
  using Result = Pack<float, Set>;
  return Result(__builtin_convertvector(reinterpret_cast<Signed>(n.raw), typename Result::Raw));
}

namespace detail {

template <class Set>
  requires Set::converts_halves
GRADWIRE_HOST_INLINE Pack<std::uint32_t, Set> half_code(const Pack<float, Set>& x) {
  Pack<std::uint32_t, Set> codes;
  Set::to_halves(x.raw, codes.raw);
  return codes;
}

template <class Set>
  requires Set::converts_halves
GRADWIRE_HOST_INLINE Pack<float, Set> half_value(const Pack<std::uint32_t, Set>& codes) {
  Pack<float, Set> x;
  Set::from_halves(codes.raw, x.raw);
  return x;
}

}  // namespace detail
}  // namespace gradwire
