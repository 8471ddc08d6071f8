#pragma once

#include <optional>
#include <string>
#include <vector>

#include "../common/settings.hpp"
#include "augmentation.hpp"

namespace train {

/// The flags that only gradwire-train has.
struct ImageSettings {
  Augmentation augmentation;
  std::optional<int> auc_class;
  std::vector<std::string> inputs;
  int top = 3;
};

/// See `parse_flags`.
std::optional<int> parse_settings(int argc, const char* const* argv, Settings& settings,
                                  ImageSettings& images);

}  // namespace train
