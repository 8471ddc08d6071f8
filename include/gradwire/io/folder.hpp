#pragma once

// A checkpoint's folder. A new one is written beside it, and two renames swap them. Whenever the program
// dies, one of `folder` and its retired name holds a whole checkpoint.

#include <algorithm>
#include <charconv>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <system_error>
#include <vector>

#include "gradwire/io/file.hpp"

namespace gradwire::detail {

inline constexpr std::string_view model_file = "model.safetensors";
inline constexpr std::string_view state_file = "state.safetensors";
inline constexpr std::string_view retired_suffix = ".gradwire-old";

inline constexpr const char* best_name = "best";
/// Holds the best whole epoch while "best" holds an epoch that was cut short.
inline constexpr const char* whole_best_name = "best-whole-epoch";

/// The files that belong to one rank are named by one of these and its number.
inline constexpr std::string_view shard_prefix = "shard-", own_prefix = "rank-";

inline std::string part_file(std::string_view prefix, int rank) {
  return text(prefix, zero_padded(rank, 5), ".safetensors");
}

/// The rank in such a name, if it is one.
inline std::optional<int> rank_in(std::string_view name, std::string_view prefix) {
  int rank = -1;
  if (name.starts_with(prefix)) std::from_chars(name.data() + prefix.size(), name.data() + name.size(), rank);
  return rank >= 0 && name == part_file(prefix, rank) ? std::optional(rank) : std::nullopt;
}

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
  /// Follows links.
  explicit CheckpointFolder(const Path& path) {
    if (path.empty()) throw InvalidArgument("a checkpoint's path must not be empty.");
    std::error_code error;
    path_ = std::filesystem::weakly_canonical(std::filesystem::absolute(path), error);
    if (error) refuse_path("find", path, error);
    if (!path_.has_filename()) path_ = path_.parent_path();
    require_no_dangling_link(path_);
  }

  /// One of that `name` in `parent`, even if a link has the name.
  CheckpointFolder(const Path& parent, const Path& name) : path_(CheckpointFolder(parent).path_ / name) {}

  [[nodiscard]] const Path& path() const { return path_; }
  [[nodiscard]] Path draft() const { return Path(path_) += draft_suffix; }
  [[nodiscard]] Path retired() const { return Path(path_) += retired_suffix; }

  /// Returns the folder that holds the checkpoint's files now.
  [[nodiscard]] Path current() const { return !is_there(path_) && is_there(retired()) ? retired() : path_; }

  /// Lists where this site may have the files of a checkpoint that another site has under this name. A kill
  /// may have kept it from committing its draft, or from putting back the best whole epoch, or it may have
  /// gone on.
  [[nodiscard]] std::vector<Path> places() const {
    std::vector<Path> all{path_, retired(), draft()};
    if (path_.filename() == best_name) all.push_back(path_.parent_path() / whole_best_name);
    return all;
  }

  void require_replaceable() const {
    const auto is_ours = [](const Path& entry) {
      return entry.native().ends_with(lock_suffix) || entry.native().ends_with(probe_suffix);
    };
    if (holds_checkpoint(path_) || std::ranges::all_of(entries_of(path_), is_ours)) return;
    throw InvalidArgument(text(quoted_path(path_),
                               " holds files but no checkpoint. A checkpoint replaces its ",
                               "folder, so give it one of its own."));
  }

  void start_draft() const {
    drop_draft();
    make_folder(draft());
  }
  void drop_draft() const { remove_own_files(draft()); }

  /// Puts the draft, whose files are durable, in the checkpoint's place.
  void commit() const {
    if (is_there(path_)) {
      clear_retired();
      rename_path(path_, retired());
    }
    rename_path(draft(), path_);
    File::to_read(path_.parent_path()).sync();
    clear_retired();
  }

  /// Removes the checkpoint. The folder stays if the user has put files there.
  void remove() const {
    for (const Path& folder : {draft(), retired(), path_}) remove_own_files(folder);
  }

 private:
  static void remove_own_files(const Path& folder) {
    std::error_code ignored;
    for (const Path& path : {folder / state_file, folder / model_file})
      std::filesystem::remove(path, ignored);
    for (const Path& path : is_directory(folder, ignored) ? entries_of(folder) : std::vector<Path>()) {
      const std::string name = path.filename().string();
      if (rank_in(name, shard_prefix) || rank_in(name, own_prefix)) std::filesystem::remove(path, ignored);
    }
    std::filesystem::remove(folder, ignored);
  }

  /// Files that the user has put into the old folder move to the new one.
  void clear_retired() const {
    remove_own_files(retired());
    for (const Path& entry : entries_of(retired())) rename_path(entry, path_ / entry.filename());
    remove_own_files(retired());
  }

  Path path_;
};

}  // namespace gradwire::detail
