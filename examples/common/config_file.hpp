#pragma once

// Flags in a file: what --config reads, and what a run writes.

#include <CLI/CLI.hpp>
#include <algorithm>
#include <array>
#include <cstdint>
#include <functional>
#include <iomanip>
#include <iterator>
#include <set>
#include <sstream>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "settings.hpp"
#include "strict_flags.hpp"

namespace train {

/// The first line of the file that a run writes. The files of version 1 have no such line.
inline std::string settings_heading(const CLI::App& app) {
  return "# The settings of " + app.get_name() + ", version 2";
}

/// TOML or INI as editors and people write it: with a byte order mark, in any case, with _ for -.
class ConfigFile : public CLI::ConfigTOML {
 public:
  explicit ConfigFile(const CLI::App& app) : app_(&app) {}

  std::function<bool(const std::string& name)> takes = [](const std::string& /*name*/) { return true; };

  std::vector<CLI::ConfigItem> from_config(std::istream& file) const override {
    std::string text(std::istreambuf_iterator<char>(file), {});
    if (text.find('\0') != std::string::npos)
      throw CLI::ConfigError("the config file is not UTF-8. It may be UTF-16.");
    std::ranges::replace(text, '\r', '\n');
    const bool has_heading = text.find(settings_heading(*app_)) != std::string::npos;
    hide_quoted_hashes(text);
    std::istringstream lines(text.starts_with("\xef\xbb\xbf") ? text.substr(3) : text);
    std::vector<CLI::ConfigItem> entries = CLI::ConfigTOML::from_config(lines);
    for (CLI::ConfigItem& item : entries) {
      item.name = CLI::detail::to_lower(item.name);
      std::ranges::replace(item.name, '_', '-');
      for (std::string& value : item.inputs) std::ranges::replace(value, hidden_hash, '#');
    }
    if (!has_heading && is_of_a_run(entries)) upgrade_version_1(entries);
    require_one_value_each(entries);
    std::erase_if(entries, [&](const CLI::ConfigItem& item) { return !takes(item.name); });
    return entries;
  }

 private:
  static constexpr char hidden_hash = '\1';

  using Entries = std::vector<CLI::ConfigItem>;

  static bool has(const Entries& entries, const std::string& name) {
    return std::ranges::count(entries, name, &CLI::ConfigItem::name) > 0;
  }

  /// A run writes all of these, and nobody else would.
  static bool is_of_a_run(const Entries& entries) {
    const auto is_there = [&](const char* name) { return has(entries, name); };
    return std::ranges::all_of(
        std::array{"top", "check-every", "min-steps-per-epoch", "drop-channels", "min-delta", "log-every"},
        is_there);
  }

  /// Spells out what such a file meant to the run that wrote it. There, integers could be octal or
  /// hexadecimal, an empty value was none, lr and momentum had six digits, and gap-aware divided the rate.
  void upgrade_version_1(Entries& entries) const {
    bool gap_aware = false;
    for (CLI::ConfigItem& item : entries) {
      const CLI::Option* option = app_->get_option_no_throw("--" + item.name);
      if (option == nullptr || item.inputs.size() != 1) continue;
      std::string& value = item.inputs.front();
      std::int64_t integer = 0;
      float real = 0;
      if (strict_flags::takes_integer(*option) && CLI::detail::lexical_cast(value, integer))
        value = std::to_string(integer);
      if ((item.name == "lr" || item.name == "momentum") && CLI::detail::lexical_cast(value, real))
        value = (std::ostringstream() << real).str();
      if (item.name == "schedule" && value.empty()) value = "constant";
      gap_aware = gap_aware || (item.name == "staleness" && value == "gap-aware");
    }
    std::erase_if(entries,
                  [](const CLI::ConfigItem& item) { return item.inputs == std::vector<std::string>{""}; });
    if (gap_aware && !has(entries, "whole-rate")) entries.push_back({{}, "whole-rate", {"false"}});
  }

  /// CLI11 would take the first of two values, and an empty one for true. An empty list stands for none.
  void require_one_value_each(Entries& entries) const {
    std::set<std::string> seen;
    for (const CLI::ConfigItem& item : entries) {
      const CLI::Option* option = app_->get_option_no_throw("--" + item.name);
      if (option == nullptr) continue;
      if (!seen.insert(item.name).second)
        throw CLI::ConfigError("the config file gives " + item.name + " twice.");
      if (item.inputs.empty() ? option->get_expected_max() <= 1 : item.inputs.front().empty())
        throw CLI::ConfigError("the config file gives " + item.name + " an empty value.");
    }
    std::erase_if(entries,
                  [](const CLI::ConfigItem& item) { return item.inputs.empty() && item.parents.empty(); });
  }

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

  const CLI::App* app_;
};

/// What was given stays as it was typed, and what is unset is left out. A default that follows from other
/// flags is a comment, so that it follows them again.
inline std::string config_of(CLI::App& app, const Settings& s) {
  const std::set<std::string> derived{"device", "lr",   "momentum", "loss-scale", "epochs",
                                      "watch",  "goal", "compress", "data-format"};
  for (CLI::Option* option :
       app.get_options([](const CLI::Option* o) { return o->count() == 0 && o->get_type_size() > 0; }))
    option->capture_default_str();
  if (s.lr) app.get_option("--lr")->default_str((std::ostringstream() << *s.lr).str());
  if (s.momentum) app.get_option("--momentum")->default_str((std::ostringstream() << *s.momentum).str());
  if (s.weight_decay)
    app.get_option("--weight-decay")->default_str((std::ostringstream() << *s.weight_decay).str());
  if (s.steps) app.get_option("--steps")->default_str(std::to_string(*s.steps));
  if (s.epochs) app.get_option("--epochs")->default_str(std::to_string(*s.epochs));
  std::istringstream all(app.config_to_str(true));
  std::string config = settings_heading(app) + '\n';
  for (std::string line; std::getline(all, line);) {
    const std::string name = line.substr(0, line.find('='));
    const CLI::Option* option = app.get_option_no_throw("--" + name);
    const bool given = option != nullptr && option->count() > 0;
    const bool unset = line.ends_with("=\"\"") || line.ends_with("=\"[]\"") || line.ends_with("=\"{}\"") ||
                       line.ends_with("=false");
    if (name != "resume" && name != "rank" && name != "prompt" && name != "no-saved-settings" &&
        (given || !unset))
      config += (!given && derived.contains(name) ? "# " : "") + line + '\n';
  }
  return config;
}

/// The flags that all processes of a job must share, with their values in a form that does not depend on how
/// they were given. Paths may differ from host to host.
inline std::vector<std::pair<std::string, std::string>> shared_flags_of(const CLI::App& app,
                                                                        const Settings& s) {
  const std::set<std::string> own{"help",   "config", "no-saved-settings", "ranks",  "rank",   "address",
                                  "data",   "out",    "weights",           "inputs", "prompt", "sample-bytes",
                                  "listen", "join",   "min-ranks"};
  std::vector<std::pair<std::string, std::string>> flags;
  for (const CLI::Option* option : app.get_options()) {
    if (own.contains(option->get_single_name())) continue;
    std::string value =
        option->count() > 0 ? CLI::detail::join(option->results()) : option->get_default_str();
    if (option->get_expected_min() == 0) value = option->count() > 0 && option->as<bool>() ? "true" : "false";
    if (option->get_single_name() == "whole-rate") value = s.strategy.whole_rate ? "true" : "false";
    std::erase_if(value, [](char c) { return std::string_view("[]{} ").find(c) != std::string_view::npos; });
    if (const auto number = strict_flags::real_in(value); number && strict_flags::takes_real(*option))
      value = (std::ostringstream() << std::setprecision(15) << *number).str();
    flags.emplace_back(option->get_name(), CLI::detail::to_lower(value));
  }
  return flags;
}

}  // namespace train
