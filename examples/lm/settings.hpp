#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "../common/settings.hpp"

namespace lm {

/// The flags that only gradwire-lm has.
struct Settings {
  std::int64_t layers = 3, width = 96, context = 64;
  std::string prompt;
  std::int64_t sample_bytes = 400;
};

/// The width of an attention head.
inline constexpr std::int64_t head_width = 32;

/// See `train::parse_flags`.
std::optional<int> parse_settings(int argc, const char* const* argv, train::Settings& shared, Settings& own);

}  // namespace lm
