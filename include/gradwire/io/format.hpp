#pragma once

// The metadata by which the files of a checkpoint belong together. docs/checkpoints.md has the format.

#include <cstddef>
#include <cstdint>
#include <optional>
#include <random>
#include <sstream>
#include <string>
#include <string_view>
#include <vector>

#include "gradwire/core/tensor_table.hpp"

namespace gradwire::detail {

/// In all files but the model's: a number that is drawn for each save.
inline constexpr const char* id_key = "gradwire.id";

inline std::uint64_t draw_id() {
  std::random_device random;
  return std::uint64_t{random()} << 32U | random();
}

// These are in the state file.
inline constexpr const char* ranks_key = "gradwire.ranks";
inline constexpr const char* model_key = "gradwire.model";  ///< The checksum of the model file.
inline constexpr const char* time_key = "gradwire.time";    ///< Rank 0's, in milliseconds since 1970.
inline constexpr const char* parts_key = "gradwire.parts";  ///< The names of all ranks' files.
inline constexpr const char* here_key = "gradwire.here";    ///< Those of them that this folder holds.

/// Describes a tensor's strides, or returns "" if it is row-major. State lies in the order of its tensor's
/// memory.
inline std::string strides_of(const Tensor& tensor) {
  return tensor.strides.empty() ? "" : describe(Shape(tensor.strides));
}
inline std::string strides_key(const Tensor& tensor) { return text("gradwire.strides/", tensor.name); }

inline std::vector<std::string> words_in(std::string_view list) {
  std::istringstream in{std::string(list)};
  std::vector<std::string> words;
  for (std::string word; in >> word;) words.push_back(word);
  return words;
}

/// A natural number of at most 15 digits.
inline std::optional<std::size_t> natural_in(std::string_view word) {
  const bool fits = word.size() <= 15 && word.find_first_not_of("0123456789") == std::string_view::npos;
  const std::optional<double> number = fits ? parse_number(word) : std::nullopt;
  return number ? std::optional(static_cast<std::size_t>(*number)) : std::nullopt;
}

/// Where an array of a rank's file lies in its state, which has a row for each rank or host, or only one.
struct Place {
  std::size_t row = 0, rows = 1, offset = 0;

  bool operator==(const Place&) const = default;

  /// What a rank's own file means where it names no place. A shard means the default.
  static Place of_rank(int rank, int ranks) {
    return {static_cast<std::size_t>(rank), static_cast<std::size_t>(ranks), 0};
  }

  static std::string key_for(std::string_view array) { return text("gradwire.place/", array); }
  [[nodiscard]] std::string spelled() const { return text(row, " ", rows, " ", offset); }

  static std::optional<Place> parse(std::string_view spelled) {
    std::vector<std::size_t> numbers;
    for (const std::string& word : words_in(spelled)) {
      const std::optional<std::size_t> number = natural_in(word);
      if (!number) return std::nullopt;
      numbers.push_back(*number);
    }
    if (numbers.size() != 3 || numbers[0] >= numbers[1]) return std::nullopt;
    return Place{numbers[0], numbers[1], numbers[2]};
  }
};

}  // namespace gradwire::detail
