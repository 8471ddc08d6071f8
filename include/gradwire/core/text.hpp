#pragma once

#include <array>
#include <charconv>
#include <concepts>
#include <cstdint>
#include <initializer_list>
#include <locale>
#include <optional>
#include <sstream>
#include <string>
#include <string_view>

#include "gradwire/core/inline.hpp"

namespace gradwire::detail {

/// One piece of a message. Numbers print in their shortest exact form, whatever the locale.
class Word {
 public:
  GRADWIRE_COLD explicit Word(std::string_view words) : words_(words) {}
  GRADWIRE_COLD explicit Word(const char* words) : words_(words) {}

  template <class Number>
    requires std::integral<Number> || std::floating_point<Number>
  GRADWIRE_COLD explicit Word(Number number) {
    const char* end = std::to_chars(digits_.data(), digits_.data() + digits_.size(), number).ptr;
    digit_count_ = static_cast<std::size_t>(end - digits_.data());
  }

  [[nodiscard]] std::string_view view() const {
    return digit_count_ > 0 ? std::string_view(digits_.data(), digit_count_) : words_;
  }

 private:
  std::string_view words_;
  std::array<char, 32> digits_{};
  std::size_t digit_count_ = 0;
};

GRADWIRE_COLD inline std::string join(std::initializer_list<Word> words) {
  std::string joined;
  for (const Word& word : words) joined += word.view();
  return joined;
}

template <class... Words>
GRADWIRE_HOST_INLINE std::string text(const Words&... words) {
  return join({Word(words)...});
}

GRADWIRE_COLD inline std::string zero_padded(std::int64_t number, std::size_t width) {
  std::string digits = text(number);
  return digits.size() < width ? digits.insert(0, width - digits.size(), '0') : digits;
}

/// A user's text in quotes, with control characters spelled out so that it stays on one line of a log.
GRADWIRE_COLD inline std::string in_quotes(std::string_view raw) {
  constexpr std::string_view hex = "0123456789abcdef";
  std::string out = "\"";
  for (const char c : raw) {
    const auto code = static_cast<unsigned char>(c);
    if (code < 0x20 || code == 0x7f) {
      out += {'\\', 'x', hex[code / 16], hex[code % 16]};
    } else {
      if (c == '"' || c == '\\') out += '\\';
      out += c;
    }
  }
  return out += '"';
}

inline std::string_view trimmed(std::string_view typed) {
  constexpr std::string_view spaces = " \t\r\n";
  typed = typed.substr(0, typed.find_last_not_of(spaces) + 1);
  return typed.substr(typed.empty() ? 0 : typed.find_first_not_of(spaces));
}

/// The decimal number that `typed` holds, spaces aside, or nothing.
GRADWIRE_COLD inline std::optional<double> parse_number(std::string_view typed) {
  // The streams of libc++ would also take "nan", "inf" and hexadecimal numbers.
  if (trimmed(typed).find_first_not_of("0123456789+-.eE") != std::string_view::npos) return std::nullopt;
  std::istringstream in{std::string(typed)};
  in.imbue(std::locale::classic());
  double number = 0;
  char extra = 0;
  if (!(in >> number) || in >> extra) return std::nullopt;
  return number;
}

}  // namespace gradwire::detail
