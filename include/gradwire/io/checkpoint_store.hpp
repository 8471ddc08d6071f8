#pragma once

#include <algorithm>
#include <charconv>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

#include "gradwire/io/folder.hpp"

namespace gradwire::detail {

/// The folder of a run's checkpoints, as one process finds and changes it.
class CheckpointStore {
 public:
  explicit CheckpointStore(Path folder) : folder_(folder.empty() ? "." : std::move(folder)) {}

  [[nodiscard]] const Path& folder() const { return folder_; }

  static std::string name_of(std::int64_t step) { return text(prefix, zero_padded(step, 9)); }

  /// Returns where the checkpoint of that name is now. A link is never followed, since it may lead to another
  /// run's checkpoint.
  [[nodiscard]] Path place_of(const Path& name) const {
    const Path path = folder_ / name, retired = Path(path) += retired_suffix;
    return !is_taken(path) && is_taken(retired) ? retired : path;
  }

  /// Lists the checkpoints, newest first. A folder that has lost its files counts too, unless it is older
  /// than all that have files: pruning leaves such a folder if the user has put files into it.
  [[nodiscard]] std::vector<Path> list() const {
    std::vector<Path> paths;
    for (const auto& entry : by_step()) paths.push_back(entry.second);
    const auto oldest =
        std::find_if(paths.rbegin(), paths.rend(), [&, this](const Path& path) { return has_files(path); });
    if (oldest != paths.rend()) paths.erase(oldest.base(), paths.end());
    return paths;
  }

  /// Lists the checkpoints after `step`, which are damaged or belong to another run. Resuming and pruning
  /// would both prefer them.
  [[nodiscard]] std::vector<Path> later_than(std::int64_t step) const {
    std::vector<Path> others;
    for (const auto& [later, path] : by_step()) {
      if (later > step) others.push_back(place_of(path.filename()));
    }
    return others;
  }

  /// Keeps the newest `keep` checkpoints, or all if that is 0.
  void prune(std::size_t keep) const {
    std::size_t count = 0;
    for (const auto& [step, path] : by_step()) {
      if (keep > 0 && has_files(path) && ++count > keep) remove(path.filename());
    }
  }

  /// Lists the checkpoints that have a draft, such as the remains of an interrupted save.
  [[nodiscard]] std::vector<CheckpointFolder> with_drafts() const {
    std::vector<CheckpointFolder> folders;
    for (const Path& entry : entries_of(folder_)) {
      if (entry.extension() == draft_suffix) folders.emplace_back(folder_, entry.stem());
    }
    return folders;
  }

  /// Removes a checkpoint. Its folder stays if the user has put files there.
  void remove(const Path& name) const {
    const Path path = folder_ / name;
    is_link(path) ? void(std::filesystem::remove(path)) : CheckpointFolder(path).remove();
  }

  /// Replaces the checkpoint `name` with `other`, and keeps the user's files from the old folder.
  void replace(const Path& name, const Path& other) const {
    remove(name);
    for (const Path& entry : entries_of(folder_ / name))
      rename_path(entry, folder_ / other / entry.filename());
    rename_path(folder_ / other, folder_ / name);
  }

  /// Moves `paths` to a new folder, and returns that folder.
  [[nodiscard]] Path set_aside(const std::vector<Path>& paths) const {
    Path aside = unused_path((folder_ / "set-aside-").string());
    make_folder(aside);
    for (const Path& path : paths) rename_path(path, aside / path.filename());
    return aside;
  }

 private:
  static constexpr std::string_view prefix = "step-";

  /// Returns false also if the files cannot be seen. A load then says why.
  [[nodiscard]] bool has_files(const Path& path) const {
    const Path place = place_of(path.filename());
    std::error_code unseen;
    return exists(place / state_file, unseen) || exists(place / model_file, unseen);
  }

  [[nodiscard]] std::map<std::int64_t, Path, std::greater<>> by_step() const {
    std::map<std::int64_t, Path, std::greater<>> found;
    for (const Path& entry : entries_of(folder_)) {
      const std::string name =
          (entry.extension() == retired_suffix ? entry.stem() : entry.filename()).string();
      if (!name.starts_with(prefix)) continue;
      std::int64_t step = 0;
      const auto [end, error] = std::from_chars(name.data() + prefix.size(), name.data() + name.size(), step);
      if (error == std::errc() && end == name.data() + name.size()) found[step] = folder_ / name;
    }
    return found;
  }

  Path folder_;
};

}  // namespace gradwire::detail
