#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

namespace perf {

/// Names and defaults are those of nccl-tests, where it has the flag.
struct Settings {
  std::string backend;
  std::optional<int> threads;
  std::optional<double> timeout;
  std::string json;  ///< "-" for standard output.
  std::vector<std::string> codecs;

  std::string collective = "all_reduce";
  std::size_t min_bytes = 32 << 20;
  std::size_t max_bytes = 32 << 20;
  std::size_t step_bytes = 1 << 20;
  std::size_t step_factor = 1;
  int iterations = 20;
  int warm_up = 1;
  int aggregated = 1;
  int checks = 1;
  std::vector<std::string> ops{"sum"};
  std::vector<std::string> types{"float"};
  int root = 0;
  int average = 1;
  bool blocking = false;

  bool advise = false;
  std::uint64_t parameters = 0;
  double step_ms = 0;
  std::optional<int> model_ranks;

  [[nodiscard]] bool on_gpu() const { return backend == "nccl" || backend == "staged"; }
};

/// The settings, or the exit status after help or a complaint has been printed.
std::variant<Settings, int> parse_settings(int argc, char** argv, std::string_view codec_specs);

}  // namespace perf
