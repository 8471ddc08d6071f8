#pragma once

#include <chrono>
#include <cstdlib>
#include <functional>
#include <optional>
#include <string_view>

#include "gradwire/core/error.hpp"
#include "gradwire/core/math.hpp"

namespace gradwire {

using Seconds = std::chrono::duration<double>;

struct BackendOptions {
  /// How long a rank waits for a peer that makes no progress. Unset, it is GRADWIRE_TIMEOUT_S, or else ten
  /// minutes.
  std::optional<Seconds> timeout{};
  /// Takes warnings. It may be called from several threads at once.
  std::function<void(std::string_view)> log{};
};

namespace detail {

/// The value of an environment variable, or nothing if it is unset or blank.
inline std::optional<std::string_view> environment(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): gradwire never sets one
  if (value == nullptr || trimmed(value).empty()) return std::nullopt;
  return value;
}

GRADWIRE_COLD inline Seconds timeout_of(const BackendOptions& options) {
  const auto positive = [](double seconds) { return is_finite(seconds) && seconds > 0; };
  if (options.timeout) {
    if (positive(options.timeout->count())) return *options.timeout;
    throw InvalidArgument(
        text("the timeout is ", options.timeout->count(), " s. It must be finite and above 0."));
  }
  const auto typed = environment("GRADWIRE_TIMEOUT_S");
  if (!typed) return std::chrono::minutes(10);
  if (const auto seconds = parse_number(*typed); seconds && positive(*seconds)) return Seconds(*seconds);
  throw InvalidArgument(
      text("GRADWIRE_TIMEOUT_S is ", in_quotes(*typed), ". It must be a number of seconds above 0."));
}

/// Options with their defaults filled in.
struct Patience {
  Seconds timeout;
  std::function<void(std::string_view)> log;

  explicit Patience(const BackendOptions& options) : timeout(timeout_of(options)), log(options.log) {}
};

}  // namespace detail
}  // namespace gradwire
