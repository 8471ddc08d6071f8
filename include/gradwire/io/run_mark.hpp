#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <utility>

#include "gradwire/io/tenure.hpp"

namespace gradwire::detail {

/// An empty file that names the swarm's run to which a checkpoint folder or a log belongs. A member that
/// takes either over thus knows whether what it finds there is its own run's.
class RunMark {
 public:
  static RunMark inside(const Path& folder) { return {folder, ""}; }
  static RunMark beside(const Path& path) { return {path.parent_path(), "." + path.filename().string()}; }

  [[nodiscard]] bool names(std::uint64_t run) const { return is_there(folder_ / text(prefix_, run)); }

  GRADWIRE_COLD void set(std::uint64_t run) const {
    for (const Path& entry : entries_of(folder_)) {
      if (entry.filename().native().starts_with(prefix_)) std::filesystem::remove(entry);
    }
    File::to_write(folder_ / text(prefix_, run)).sync();
  }

  /// That of the member whom the membership `number` has elected. A new run's `set` forgets it.
  [[nodiscard]] Tenure tenure(std::uint64_t run, std::uint32_t number) const {
    return {folder_ / text(prefix_, run, "-keeper-"), number};
  }

 private:
  RunMark(Path folder, const std::string& prefix)
      : folder_(folder.empty() ? "." : std::move(folder)), prefix_(prefix + ".gradwire-swarm-") {}

  Path folder_;
  std::string prefix_;
};

}  // namespace gradwire::detail
