#pragma once

// By itself, CLI11 reads 042 as octal, takes an empty value for the default, clamps an integer that is too
// large, wraps a negative one, and lets "nan" pass its range checks.

#include <CLI/CLI.hpp>
#include <charconv>
#include <cmath>
#include <cstdint>
#include <limits>
#include <locale>
#include <optional>
#include <sstream>
#include <string>

namespace strict_flags {

inline bool takes_integer(const CLI::Option& option) {
  return option.get_type_name().starts_with("INT") || option.get_type_name().starts_with("UINT");
}

inline bool takes_real(const CLI::Option& option) { return option.get_type_name().starts_with("FLOAT"); }

/// A decimal number that a float can hold without becoming 0 or infinite.
inline std::optional<long double> real_in(const std::string& typed) {
  if (typed.find_first_not_of("0123456789+-.eE") != std::string::npos) return std::nullopt;
  std::istringstream in(typed);
  in.imbue(std::locale::classic());
  long double number = 0;
  if (!(in >> number) || !in.eof()) return std::nullopt;
  using Float = std::numeric_limits<float>;
  const bool is_zero = typed.find_first_of("123456789") >= typed.find_first_of("eE");
  if (!is_zero && (std::abs(number) < Float::min() || std::abs(number) > Float::max())) return std::nullopt;
  return number;
}

/// Returns a complaint, or rewrites the number so that CLI11 cannot take it for another.
template <class Integer>
std::string rewrite_integer(std::string& typed) {
  Integer number = 0;
  const char* const last = typed.data() + typed.size();
  const bool has_plus = typed.starts_with('+') && !typed.starts_with("+-");
  const auto [end, error] = std::from_chars(typed.data() + (has_plus ? 1 : 0), last, number);
  if (error == std::errc::result_out_of_range) return typed + " is too large";
  if (error != std::errc() || end != last)
    return '"' + typed + "\" is not a whole decimal number" +
           (std::is_signed_v<Integer> ? "" : " of 0 or more");
  typed = std::to_string(number);
  return "";
}

/// Makes every flag that `app` has so far refuse an empty value, and every numeric one take only decimal
/// numbers.
inline void apply(CLI::App& app) {
  for (CLI::Option* option : app.get_options()) {
    if (option->get_expected_min() == 0) continue;
    const bool is_integer = takes_integer(*option), is_real = takes_real(*option);
    const bool is_unsigned = option->get_type_name().starts_with("UINT");
    const auto check = [=](std::string& typed) -> std::string {
      if (CLI::detail::trim_copy(typed).empty()) return "its value is empty";
      if (is_integer || is_real) CLI::detail::trim(typed);
      if (is_integer)
        return is_unsigned ? rewrite_integer<std::uint64_t>(typed) : rewrite_integer<std::int64_t>(typed);
      return is_real && !real_in(typed)
                 ? '"' + typed + "\" is not a decimal number within the range of a float"
                 : "";
    };
    option->transform(CLI::Validator(check, ""));
  }
}

}  // namespace strict_flags
