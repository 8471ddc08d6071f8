#pragma once

// The command line that gradwire-train and gradwire-lm share.

#include <CLI/CLI.hpp>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "settings.hpp"

namespace train {

struct OptimizerDefaults {
  float lr;
  std::optional<float> momentum{};  ///< Unset, it is the library's.
  std::optional<float> beta2{};     ///< The same.
};

/// What one program adds to the shared flags.
struct Program {
  std::string description;
  /// Replaces the defaults of some optimizers.
  std::map<std::string, OptimizerDefaults> optimizers{};
  std::string watch;  ///< The default of --watch.
  /// Adds --mode, --data, --steps, and all that concerns its model and its data alone. None goes into the
  /// group of checkpoints and logs, which must stay the last.
  std::function<void(CLI::App&)> add_flags;
  /// Throws a CLI::ValidationError for those that do not go together, and fills in its defaults.
  std::function<void()> finish;
};

CLI::Validator one_of(const std::vector<std::string>& names);
CLI::Validator at_least(int least);
CLI::Validator up_to(double most);

/// `settings` holds the program's name and defaults, and gets the flags. Returns an exit status once the help
/// or an error has been printed. It throws if it needs the settings of an earlier run and cannot have them.
std::optional<int> parse_flags(int argc, const char* const* argv, const Program& program, Settings& settings);

}  // namespace train
