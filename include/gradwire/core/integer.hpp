#pragma once

#include <concepts>
#include <cstdint>
#include <type_traits>

namespace gradwire {
namespace detail {

/// A `Value` that any integer type initializes, also between braces, where C++ would refuse to narrow.
template <std::integral Value>
class AnyInteger {
 public:
  template <std::integral From>
  constexpr AnyInteger(From value) : value_(static_cast<Value>(value)) {}
  constexpr operator Value() const { return value_; }
  constexpr AnyInteger& operator+=(AnyInteger other) { return *this = value_ + other.value_; }
  constexpr AnyInteger& operator-=(AnyInteger other) { return *this = value_ - other.value_; }

 private:
  Value value_;
};

/// The same for a double, from any number.
class AnyNumber {
 public:
  template <class From>
    requires std::is_arithmetic_v<From>
  constexpr AnyNumber(From value) : value_(static_cast<double>(value)) {}
  constexpr operator double() const { return value_; }

 private:
  double value_;
};

}  // namespace detail

using Count = detail::AnyInteger<std::int64_t>;
using Seed = detail::AnyInteger<std::uint64_t>;

}  // namespace gradwire
