#pragma once

// Reads a list such as "period=30, clip_norm=1" into the fields of a struct.

#include <algorithm>
#include <charconv>
#include <cmath>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <limits>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "gradwire/comm/options.hpp"
#include "gradwire/compress/spec.hpp"
#include "gradwire/core/integer.hpp"

namespace gradwire::detail::c {

/// The items between commas or line ends, without the spaces around them. Empty ones are left out.
inline std::vector<std::string> items_of(std::string_view list) {
  std::vector<std::string> items;
  while (!list.empty()) {
    const std::size_t end = std::min(list.find_first_of(",\n"), list.size());
    if (const std::string_view item = trimmed(list.substr(0, end)); !item.empty()) items.emplace_back(item);
    list.remove_prefix(std::min(end + 1, list.size()));
  }
  return items;
}

/// In a name, letter case does not matter, and a hyphen is an underscore.
inline std::string plain_name(std::string_view typed) {
  std::string name = lower_trimmed(typed);
  std::ranges::replace(name, '-', '_');
  return name;
}

/// Each `read` leaves its field as it is unless the list names it. `finish` refuses the names that nobody has
/// asked for. A name without a value means "true".
class Settings {
 public:
  /// `owner` is what messages say that the list was given to.
  Settings(std::string_view owner, std::string_view list) : owner_(owner) {
    for (const std::string_view item : items_of(list)) {
      const std::size_t equals = item.find('=');
      const std::string_view value = equals == std::string_view::npos ? "true" : item.substr(equals + 1);
      unread_.push_back({plain_name(item.substr(0, equals)), std::string(trimmed(value))});
    }
  }

  template <class Field>
  Settings& read(std::string_view name, Field& field) {
    if (const std::optional<Item> item = take_one(name)) parse(*item, field);
    return *this;
  }

  /// A list has its name once for each of its values.
  Settings& read(std::string_view name, std::vector<std::string>& list) {
    for (Item& item : take(name)) list.push_back(std::move(item.value));
    return *this;
  }

  /// `words` are the names of the enumerators, in their order.
  template <class Enum>
  Settings& read(std::string_view name, Enum& field, std::initializer_list<std::string_view> words) {
    if (const std::optional<Item> item = take_one(name)) field = static_cast<Enum>(place_among(*item, words));
    return *this;
  }

  void finish() const {
    if (unread_.empty()) return;
    throw InvalidArgument(
        text(owner_, " has no setting ", in_quotes(unread_[0].name), ". Use NAME=VALUE with ", known_, "."));
  }

 private:
  struct Item {
    std::string name, value;
  };

  std::vector<Item> take(std::string_view name) {
    known_ += text(known_.empty() ? "" : ", ", name);
    std::vector<Item> named, others;
    for (Item& item : unread_) (item.name == name ? named : others).push_back(std::move(item));
    unread_ = std::move(others);
    return named;
  }

  std::optional<Item> take_one(std::string_view name) {
    const std::vector<Item> named = take(name);
    if (named.size() > 1) throw InvalidArgument(text(owner_, " got the setting ", name, " twice."));
    return named.empty() ? std::nullopt : std::optional(named[0]);
  }

  [[noreturn]] void refuse(const Item& item, std::string_view needed) const {
    throw InvalidArgument(
        text(owner_, " got ", in_quotes(item.value), " for ", item.name, ", which must be ", needed, "."));
  }

  [[nodiscard]] std::ptrdiff_t place_among(const Item& item,
                                           std::initializer_list<std::string_view> words) const {
    const auto* const found = std::ranges::find(words, plain_name(item.value));
    if (found != words.end()) return found - words.begin();
    std::string all;
    for (const std::string_view word : words) all += text(all.empty() ? "one of " : ", ", word);
    refuse(item, all);
  }

  void parse(const Item& item, bool& field) const {
    field = place_among(item, {"false", "true", "0", "1"}) % 2 == 1;
  }

  template <std::floating_point Number>
  void parse(const Item& item, Number& field) const {
    const std::optional<double> number = parse_number(item.value);
    if (!number || std::abs(*number) > double{std::numeric_limits<Number>::max()})
      refuse(item, "a finite number");
    field = static_cast<Number>(*number);
  }

  template <Integer Number>
  void parse(const Item& item, Number& field) const {
    const char* const end = item.value.data() + item.value.size();
    const std::from_chars_result read = std::from_chars(item.value.data(), end, field);
    if (read.ec != std::errc() || read.ptr != end) {
      refuse(item, text("a whole number from ", std::numeric_limits<Number>::min(), " to ",
                        std::numeric_limits<Number>::max()));
    }
  }

  template <class Number>
  void parse(const Item& item, AnyInteger<Number>& field) const {
    field = parsed(item, Number());
  }
  void parse(const Item& item, Seconds& field) const { field = Seconds(parsed(item, 0.0)); }
  static void parse(const Item& item, std::optional<AnyCodec>& field) { field = parse_codec(item.value); }

  template <class Field>
  void parse(const Item& item, std::optional<Field>& field) const {
    field = parsed(item, Field(0));
  }

  template <class Field>
  [[nodiscard]] Field parsed(const Item& item, Field field) const {
    parse(item, field);
    return field;
  }

  std::string owner_, known_;
  std::vector<Item> unread_;
};

}  // namespace gradwire::detail::c
