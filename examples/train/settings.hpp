#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <variant>

namespace train {

struct Settings {
  std::string backend;  ///< Empty for mpi under a launcher, and threads otherwise.
  std::string device;
  std::optional<int> ranks;
  std::string model = "mlp";
  std::string strategy = "data-parallel";
  std::string compress = "none";
  std::string optimizer = "sgd";
  float lr = 0;
  float momentum = 0.9f;
  std::optional<float> weight_decay;
  double clip_norm = 0;
  int epochs = 5;
  int batch_size = 64;
  std::uint64_t seed = 0;
  std::filesystem::path data;
  std::filesystem::path out = "gradwire-out";
};

/// The settings, or the exit status once the help or an error has been printed.
std::variant<Settings, int> parse_settings(int argc, const char* const* argv, std::string_view codec_specs);

}  // namespace train
