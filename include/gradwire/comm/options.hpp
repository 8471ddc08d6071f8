#pragma once

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "gradwire/core/error.hpp"
#include "gradwire/core/math.hpp"

namespace gradwire {

using Seconds = std::chrono::duration<double>;

struct BackendOptions {
  /// How long a rank waits for a peer that makes no progress. Unset, it is GRADWIRE_TIMEOUT_S, or else ten
  /// minutes.
  std::optional<Seconds> timeout{};
  /// Takes warnings, which without it go to stderr. It may be called from several threads at once.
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

/// A process that has left its rank to the order of arrival has a negative one until it has met the others.
inline std::string name_of_rank(int rank) {
  return rank < 0 ? "a process without a rank" : text("rank ", rank);
}

/// Prints one line that names `rank`. It is one write, so that the lines of several ranks do not mix.
GRADWIRE_COLD inline void print_warning(int rank, std::string_view message) {
  const std::string name = name_of_rank(rank);
  std::string line = text(Error::prefix, message.starts_with(name + " ") ? "" : name + ": ");
  for (const char c : message) {
    if (const auto code = static_cast<unsigned char>(c); code >= 0x20 && code != 0x7f) {
      line += c;
    } else {
      line += c == '\n' ? " " : in_quotes({&c, 1}).substr(1, 4);
    }
  }
  line += '\n';
  static_cast<void>(std::fwrite(line.data(), 1, line.size(), stderr));
  static_cast<void>(std::fflush(stderr));
}

/// Options with their defaults filled in.
struct WaitPolicy {
  Seconds timeout;
  std::function<void(std::string_view)> log;
  bool endless = false;  ///< Waits neither warn nor time out.

  explicit WaitPolicy(const BackendOptions& options) : timeout(timeout_of(options)), log(options.log) {}

  /// Of several ranks that say the same, only one `prints`. Each tells its own `log`.
  GRADWIRE_COLD void warn(int rank, std::string_view message, bool prints = true) const {
    if (log) return log(text(Error::prefix, message));
    if (prints) print_warning(rank, message);
  }
};

}  // namespace detail
}  // namespace gradwire
