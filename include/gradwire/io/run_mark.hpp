#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <utility>

#include "gradwire/io/folder.hpp"

namespace gradwire::detail {

/// An empty file that names the swarm's run to which a checkpoint folder or a log belongs. A member that
/// takes either over thus knows whether what it finds there is its own run's.
class RunMark {
 public:
  /// The file lies in `folder`, and its name begins with `prefix`.
  explicit RunMark(Path folder, const std::string& prefix = "")
      : folder_(folder.empty() ? "." : std::move(folder)), prefix_(prefix + ".gradwire-swarm-") {}

  [[nodiscard]] bool names(std::uint64_t run) const { return is_there(folder_ / text(prefix_, run)); }

  GRADWIRE_COLD void set(std::uint64_t run) const {
    for (const Path& entry : entries_of(folder_)) {
      if (entry.filename().native().starts_with(prefix_)) std::filesystem::remove(entry);
    }
    File::to_write(folder_ / text(prefix_, run)).sync();
  }

 private:
  Path folder_;
  std::string prefix_;
};

}  // namespace gradwire::detail
