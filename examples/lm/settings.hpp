#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "../common/settings.hpp"

namespace lm {

/// The flags that only gradwire-lm has.
struct Settings {
  std::string layout = "plain", data_format;
  std::int64_t layers = 0, width = 0, vocabulary = 0, positions = 0, context = 64;
  std::string prompt;
  std::int64_t sample_bytes = 400;

  [[nodiscard]] bool is_gpt2() const { return layout == "gpt2"; }
  /// Of attention.
  [[nodiscard]] std::int64_t head_width() const { return is_gpt2() ? 64 : 32; }
  [[nodiscard]] bool reads_text() const { return data_format == "text"; }
};

/// See `train::parse_flags`.
std::optional<int> parse_settings(int argc, const char* const* argv, train::Settings& shared, Settings& own);

}  // namespace lm
