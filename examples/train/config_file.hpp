#pragma once

// Flags in a file: what --config reads, what a run writes, and what a later run takes from that.

#include <CLI/CLI.hpp>
#include <algorithm>
#include <array>
#include <cctype>
#include <filesystem>
#include <fstream>
#include <functional>
#include <iterator>
#include <set>
#include <sstream>
#include <string>
#include <utility>
#include <vector>

#include "settings.hpp"

namespace train {

inline std::string lower_case(std::string typed) {
  for (char& c : typed) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return typed;
}

/// TOML or INI as editors and people write it: with a byte order mark, in any case, with _ for -.
class ConfigFile : public CLI::ConfigTOML {
 public:
  std::function<bool(const std::string& name)> takes = [](const std::string& /*name*/) { return true; };

  std::vector<CLI::ConfigItem> from_config(std::istream& file) const override {
    std::string text(std::istreambuf_iterator<char>(file), {});
    if (text.find('\0') != std::string::npos)
      throw CLI::ConfigError("the config file is not UTF-8. It may be UTF-16.");
    hide_quoted_hashes(text);
    std::istringstream lines(text.starts_with("\xef\xbb\xbf") ? text.substr(3) : text);
    std::vector<CLI::ConfigItem> entries = CLI::ConfigTOML::from_config(lines);
    for (CLI::ConfigItem& item : entries) {
      item.name = lower_case(item.name);
      std::ranges::replace(item.name, '_', '-');
      for (std::string& value : item.inputs) std::ranges::replace(value, hidden_hash, '#');
    }
    std::erase_if(entries, [&](const CLI::ConfigItem& item) { return !takes(item.name); });
    return entries;
  }

 private:
  static constexpr char hidden_hash = '\1';

  /// CLI11 2.1 takes them for the start of a comment.
  static void hide_quoted_hashes(std::string& text) {
    char within = 0;  // A quote, or the # of a comment.
    for (char& c : text) {
      if (c == '\n' || (c == within && c != '#')) {
        within = 0;
      } else if (within == 0 && (c == '"' || c == '\'' || c == '#')) {
        within = c;
      } else if (c == '#' && within != '#') {
        c = hidden_hash;
      }
    }
  }
};

inline bool is_given(const CLI::App& app, const std::string& name) { return app.count("--" + name) > 0; }

/// Those that concern one start alone, and those that a given flag outdates.
inline std::set<std::string> not_inherited(const CLI::App& app) {
  constexpr std::array outdates{std::pair{"backend", "ranks"},        std::pair{"epochs", "steps"},
                                std::pair{"steps", "epochs"},         std::pair{"watch", "goal"},
                                std::pair{"mode", "watch"},           std::pair{"mode", "goal"},
                                std::pair{"rate-scaling", "rate-cap"}};
  std::set<std::string> names{"out", "epochs-per-run", "no-checkpoints"};
  for (const auto& [given, outdated] : outdates) {
    if (is_given(app, given)) names.insert(outdated);
  }
  return names;
}

/// Whether the flag holds points in time, which count epochs or steps as the length of the run does.
inline bool holds_moments(const CLI::ConfigItem& flag) {
  if (flag.inputs.empty()) return false;
  const std::string value = lower_case(flag.inputs.front());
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

/// A run that goes on from the one in --out, or uses its weights, takes from it the flags that were not
/// given.
inline void inherit(CLI::App& app, ConfigFile& format, const Settings& s) {
  const bool uses_its_weights = (s.mode == "validate" || s.mode == "predict") && s.weights.empty();
  std::ifstream file(std::filesystem::path(s.out) / "settings.toml");
  if (!file || !(s.resume || uses_its_weights)) return;
  const std::string earlier(std::istreambuf_iterator<char>(file), {});
  std::istringstream to_check(earlier), to_take(earlier);
  if (uses_its_weights) {
    format.takes = [](const std::string& name) {
      return name == "model" || name == "data" || name == "precision";
    };
  } else {
    require_same_unit(app, format.from_config(to_check));
    format.takes = [left_out = not_inherited(app)](const std::string& name) {
      return !left_out.contains(name);
    };
  }
  app.parse_from_stream(to_take);
}

/// What was given stays as it was typed, and what is unset is left out. A default that follows from other
/// flags is a comment, so that it follows them again.
inline std::string config_of(CLI::App& app, const Settings& s) {
  const std::set<std::string> derived{"device", "lr", "momentum", "loss-scale", "epochs", "watch", "goal"};
  for (CLI::Option* option :
       app.get_options([](const CLI::Option* o) { return o->count() == 0 && o->get_type_size() > 0; }))
    option->capture_default_str();
  if (s.lr) app.get_option("--lr")->default_val(*s.lr);
  if (s.momentum) app.get_option("--momentum")->default_val(*s.momentum);
  if (s.epochs) app.get_option("--epochs")->default_val(*s.epochs);
  std::istringstream all(app.config_to_str(true));
  std::string config;
  for (std::string line; std::getline(all, line);) {
    const std::string name = line.substr(0, line.find('='));
    const CLI::Option* option = app.get_option_no_throw("--" + name);
    const bool given = option != nullptr && option->count() > 0;
    const bool unset = line.ends_with("=\"\"") || line.ends_with("=\"[]\"") || line.ends_with("=\"{}\"") ||
                       line.ends_with("=false");
    if (name != "resume" && (given || !unset))
      config += (!given && derived.contains(name) ? "# " : "") + line + '\n';
  }
  return config;
}

}  // namespace train
