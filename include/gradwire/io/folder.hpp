#pragma once

// A checkpoint's folder. A new one is written beside it, and two renames swap them. Whenever the program
// dies, one of `folder` and its retired name holds a whole checkpoint.

#include <algorithm>
#include <filesystem>
#include <string_view>
#include <system_error>
#include <vector>

#include "gradwire/io/file.hpp"

namespace gradwire::detail {

inline constexpr std::string_view model_file = "model.safetensors";
inline constexpr std::string_view state_file = "state.safetensors";
inline constexpr std::string_view retired_suffix = ".gradwire-old";

/// A checkpoint is known by its state file, since a model file alone may come from anywhere.
inline bool holds_checkpoint(const Path& folder) { return is_there(folder / state_file); }

/// Lists a folder. The list is empty if there is no such folder, and it throws if the folder cannot be read.
inline std::vector<Path> entries_of(const Path& folder) {
  std::error_code error;
  std::vector<Path> entries;
  for (std::filesystem::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error))
    entries.push_back(entry->path());
  if (error && error != std::errc::no_such_file_or_directory) refuse_path("list the folder", folder, error);
  if (error) require_no_dangling_link(folder);
  return entries;
}

class CheckpointFolder {
 public:
  explicit CheckpointFolder(const Path& path) {
    if (path.empty()) throw InvalidArgument("a checkpoint's path must not be empty.");
    std::error_code error;
    path_ = std::filesystem::weakly_canonical(std::filesystem::absolute(path), error);
    if (error) refuse_path("find", path, error);
    if (!path_.has_filename()) path_ = path_.parent_path();
    require_no_dangling_link(path_);
  }

  /// Returns the folder that holds the checkpoint's files now.
  [[nodiscard]] Path current() const { return !is_there(path_) && is_there(retired()) ? retired() : path_; }

  void drop_draft() const { remove_own_files(draft()); }

  /// Removes the checkpoint. The folder stays if the user has put files there.
  void remove() const {
    for (const Path& folder : {draft(), retired(), path_}) remove_own_files(folder);
  }

 private:
  friend class Draft;

  [[nodiscard]] Path draft() const { return Path(path_) += draft_suffix; }
  [[nodiscard]] Path retired() const { return Path(path_) += retired_suffix; }

  static void remove_own_files(const Path& folder) {
    std::error_code ignored;
    for (const Path& path : {folder / state_file, folder / model_file, folder})
      std::filesystem::remove(path, ignored);
  }

  Path path_;
};

/// The next checkpoint of a folder, which is dropped unless it is committed.
class Draft {
 public:
  explicit Draft(const Path& target) : folder_(target) {
    const Path& old = folder_.path_;
    const auto is_lock = [](const Path& entry) { return entry.native().ends_with(lock_suffix); };
    if (!holds_checkpoint(old) && !std::ranges::all_of(entries_of(old), is_lock)) {
      throw InvalidArgument(text(quoted_path(old),
                                 " holds files but no checkpoint. A checkpoint replaces its ",
                                 "folder, so give it one of its own."));
    }
    folder_.drop_draft();
    make_folder(path());
  }

  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;
  ~Draft() { folder_.drop_draft(); }

  [[nodiscard]] Path path() const { return folder_.draft(); }

  void commit() const {
    File::to_read(path()).sync();
    if (is_there(folder_.path_)) {
      clear_retired();
      rename_path(folder_.path_, folder_.retired());
    }
    rename_path(path(), folder_.path_);
    File::to_read(folder_.path_.parent_path()).sync();
    clear_retired();
  }

 private:
  /// Files that the user has put into the old folder move to the new one.
  void clear_retired() const {
    CheckpointFolder::remove_own_files(folder_.retired());
    for (const Path& entry : entries_of(folder_.retired()))
      rename_path(entry, folder_.path_ / entry.filename());
    CheckpointFolder::remove_own_files(folder_.retired());
  }

  CheckpointFolder folder_;
};

}  // namespace gradwire::detail
