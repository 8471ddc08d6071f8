#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <gradwire/train/model.hpp>
#include <string>
#include <vector>

#include "settings.hpp"

namespace lm {

/// Tokens as a data set of windows of `context` + 1: the inputs, and one further target.
struct Windows {
  std::vector<std::uint8_t> bytes;
  std::size_t width = 1;  ///< Of a token, which is little-endian.
  std::size_t context = 0;
  std::size_t stride = 1;  ///< From one window to the next.
  bool shifts = false;     ///< Each use of a window moves it on at random, by less than the stride.

  [[nodiscard]] std::size_t tokens() const { return bytes.size() / width; }
  [[nodiscard]] std::int64_t token(std::size_t index) const;
  [[nodiscard]] std::size_t size() const { return (tokens() - context - (shifts ? stride : 1)) / stride + 1; }
  /// The windows, end to end.
  [[nodiscard]] std::vector<std::int64_t> load(gradwire::Batch batch, std::uint64_t seed) const;
};

struct Corpus {
  Windows train, validation;
};

/// Every twentieth block of the text is held out, since a text's end may be unlike its start.
Corpus read_corpus(const std::filesystem::path& path, const Settings& settings);

/// As valid UTF-8, and without the control characters by which a text could command the terminal.
std::string printable(const std::string& bytes);

}  // namespace lm
