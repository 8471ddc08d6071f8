#pragma once

// What a run takes from the settings.toml of the run before it in the same folder.

#include <CLI/CLI.hpp>
#include <algorithm>
#include <array>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <optional>
#include <set>
#include <sstream>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "config_file.hpp"
#include "settings.hpp"

namespace train {

inline bool is_given(const CLI::App& app, const std::string& name) {
  const CLI::Option* option = app.get_option_no_throw("--" + name);
  return option != nullptr && option->count() > 0;
}

inline std::string usual_codec(const std::string& strategy) {
  return strategy == "diloco" ? "two-bit" : "none";
}

/// Those that concern one start alone, and those that a given flag outdates.
inline std::set<std::string> not_inherited(const CLI::App& app, const std::vector<CLI::ConfigItem>& earlier) {
  std::set<std::string> names{"out", "epochs-per-run", "no-checkpoints", "join"};
  for (const auto& [given, outdated] : {std::pair{"epochs", "steps"}, std::pair{"steps", "epochs"},
                                        std::pair{"watch", "goal"}, std::pair{"join", "listen"}}) {
    if (is_given(app, given)) names.insert(outdated);
  }
  const auto saved = [&](const std::string& name) {
    const auto had = std::ranges::find(earlier, name, &CLI::ConfigItem::name);
    return had == earlier.end() || had->inputs.empty() ? "" : CLI::detail::to_lower(had->inputs.front());
  };
  const auto typed = [&](const std::string& name) {
    return is_given(app, name) ? CLI::detail::to_lower(app.get_option("--" + name)->results().back()) : "";
  };
  const auto changes = [&](const std::string& name) {
    return is_given(app, name) && saved(name) != typed(name);
  };
  if (changes("backend")) names.insert({"ranks", "address", "listen", "min-ranks", "period-time"});
  if (changes("backend") && saved("backend") == "swarm") names.insert("silence");
  if (changes("mode")) names.insert({"watch", "goal"});
  if (changes("rate-scaling")) names.insert("rate-cap");
  const bool had_usual_codec = saved("compress").empty();
  const bool repeats_it = had_usual_codec && typed("compress") == usual_codec(saved("strategy"));
  if (is_given(app, "compress") ? changes("compress") && !repeats_it : had_usual_codec && changes("strategy"))
    names.insert({"residual-decay", "mean-over-senders"});
  if (!changes("strategy")) return names;
  names.insert("overlap");
  for (const CLI::Option* option : app.get_options()) {
    if (option->get_group() == app.get_option("--strategy")->get_group())
      names.insert(option->get_single_name());
  }
  return names;
}

/// Whether the flag holds points in time, which count epochs or steps as the length of the run does.
inline bool holds_moments(const CLI::ConfigItem& flag) {
  if (flag.inputs.empty()) return false;
  const std::string value = CLI::detail::to_lower(flag.inputs.front());
  if (flag.name == "warm-up") return value.find_first_of("123456789") != std::string::npos;
  const auto has = [&](const char* kind) { return value.find(kind) != std::string::npos; };
  return (flag.name == "schedule" || flag.name == "momentum-schedule" || flag.name == "decay-schedule") &&
         std::ranges::any_of(std::array{"exponential", "multistep", "restarts", "warmup"}, has);
}

inline void require_same_unit(const CLI::App& app, const std::vector<CLI::ConfigItem>& earlier) {
  const auto had = [&](const char* name) {
    return std::ranges::count(earlier, name, &CLI::ConfigItem::name) > 0;
  };
  const bool counted_steps = had("steps") && !had("epochs");
  if (counted_steps ? !is_given(app, "epochs") : is_given(app, "epochs") || !is_given(app, "steps")) return;
  for (const CLI::ConfigItem& flag : earlier) {
    if (!holds_moments(flag) || is_given(app, flag.name)) continue;
    throw CLI::ValidationError(
        "--" + flag.name,
        counted_steps
            ? "the run's counts steps, and with --epochs it would count epochs. Give it again"
            : "the run's counts epochs, and with --steps alone it would count steps. Give --epochs too");
  }
}

/// False too if their folder cannot be read, which the search for the newest one will report.
inline bool has_checkpoints(const std::filesystem::path& out) {
  std::error_code unread;
  return std::ranges::any_of(std::filesystem::directory_iterator(out / "checkpoints", unread),
                             [](const auto& entry) {
                               const std::string name = entry.path().filename().string();
                               return name.starts_with("step-") || name.starts_with("best");
                             });
}

/// The whole text of the settings.toml in `out`, or nothing if no run has saved anything there.
inline std::optional<std::string> read_saved_settings(const std::filesystem::path& out) {
  const std::filesystem::path path = out / "settings.toml";
  const auto refuse = [&](const std::string& fault) {
    return std::runtime_error(path.string() + " " + fault +
                              ". Restore it, or give all the flags of its run and --no-saved-settings.");
  };
  std::error_code error;
  if (symlink_status(path, error).type() == std::filesystem::file_type::not_found) {
    if (has_checkpoints(out)) throw refuse("is missing, though its run has checkpoints");
    return std::nullopt;
  }
  const std::uintmax_t size = file_size(path, error);
  std::string text(error ? 0 : size, '\0');
  if (!error && !std::ifstream(path).read(text.data(), std::ssize(text)))
    error.assign(errno, std::generic_category());
  if (error) throw refuse("cannot be read: " + error.message());
  // Every run writes this flag last.
  const std::size_t last = text.rfind("log-every");
  if (last == std::string::npos || text.find_first_of("\r\n", last) == std::string::npos)
    throw refuse(text.empty() ? "is empty" : "is cut short: it has no whole line for log-every");
  return text;
}

/// A run that goes on from the one in --out, or uses its weights, takes from it the flags that were not
/// given.
inline void inherit(CLI::App& app, ConfigFile& format, const Settings& s) {
  const bool uses_its_weights = (s.mode == "validate" || s.mode == "predict") && s.weights.empty();
  if (s.no_saved_settings || !(s.resume || uses_its_weights)) return;
  const std::optional<std::string> earlier = read_saved_settings(s.out);
  if (!earlier) return;
  std::istringstream to_check(*earlier), to_take(*earlier);
  if (uses_its_weights) {
    format.takes = [](const std::string& name) {
      return std::set<std::string>{"model",   "layout",    "layers", "width",       "vocabulary",
                                   "context", "positions", "data",   "data-format", "precision"}
          .contains(name);
    };
  } else {
    const std::vector<CLI::ConfigItem> flags = format.from_config(to_check);
    require_same_unit(app, flags);
    format.takes = [left_out = not_inherited(app, flags)](const std::string& name) {
      return !left_out.contains(name);
    };
  }
  app.parse_from_stream(to_take);
}

}  // namespace train
