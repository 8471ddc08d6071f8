#pragma once

// What the programs print and write, beyond the library's logs. Rank 0 calls it, and for the settings
// so does each rank that keeps checkpoints.

#include <cstdint>
#include <gradwire/comm/backend.hpp>
#include <gradwire/core/tensor_table.hpp>
#include <gradwire/io/path_lock.hpp>
#include <gradwire/train/run_plan.hpp>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "settings.hpp"

namespace train {

/// The file is whole at any moment, with its old text or the new.
void replace_text(const std::filesystem::path& path, const std::string& text);

struct Summary {
  int ranks = 0;
  gradwire::Position position;
  gradwire::Totals totals;  ///< With the mean of the ranks' bytes.
  std::optional<gradwire::Metrics> test;
  std::vector<std::uint64_t> weights_hash;
};

using OutputLock = std::unique_ptr<gradwire::detail::PathLock>;

/// Makes the folder now, so that a bad one is found before the work and not after, and refuses it if another
/// job is writing the same files. Each mode that does not train has files of its own, and so a lock of its
/// own.
[[nodiscard]] OutputLock claim_output(const Settings& settings, const gradwire::AnyBackend& world);

/// By the summary in the folder, or 0 if there is none.
std::int64_t steps_of_last_run(const Settings& settings);

void print_start(const Settings& settings, int ranks, const std::string& data,
                 std::span<const gradwire::Tensor> tensors);

// Each of these replaces a file in one step. The modes that do not train leave the files of a training alone.

void write_settings(const Settings& settings);

/// Gives its settings and its summary names such as summary.json.before-1.
void set_aside_last_run(const Settings& settings);
void write_summary(const Settings& settings, const Summary& summary);
void write_values(const Settings& settings, const gradwire::NamedValues& values);
void write_json(const Settings& settings, const std::string& name, const nlohmann::ordered_json& json);

}  // namespace train
