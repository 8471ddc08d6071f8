#pragma once

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>

#include "gradwire/core/error.hpp"
#include "gradwire/core/function_ref.hpp"

namespace gradwire::detail {

using Path = std::filesystem::path;

inline std::string quoted_path(const Path& path) { return in_quotes(path.string()); }

inline std::span<const std::byte> bytes_in(std::string_view words) { return std::as_bytes(std::span(words)); }

[[noreturn]] inline void refuse_path(std::string_view attempt, const Path& path, std::error_code error) {
  throw Error(text("cannot ", attempt, " ", quoted_path(path), ": ", error.message(), "."));
}

/// Whether the path leads to something. It throws where that cannot be known, as in a folder that is closed
/// to this user.
inline bool is_there(const Path& path) {
  std::error_code error;
  const std::filesystem::file_type type = std::filesystem::status(path, error).type();
  if (type == std::filesystem::file_type::not_found) return false;
  if (error) refuse_path("look for", path, error);
  return true;
}

inline bool is_link(const Path& path) {
  std::error_code missing;
  return std::filesystem::is_symlink(path, missing);
}

/// Whether something has that name, even a dangling link.
inline bool is_taken(const Path& path) { return is_link(path) || is_there(path); }

/// Throws if the path goes through a dangling link. Its target may be out of reach rather than missing, as on
/// a disk that is not mounted.
inline void require_no_dangling_link(Path path) {
  while (path.has_relative_path() && !is_taken(path)) path = path.parent_path();
  if (is_link(path) && !is_there(path)) {
    throw Error(
        text(quoted_path(path), " is a link to ", quoted_path(read_symlink(path)), ", which is not there."));
  }
}

/// Returns `stem` with the lowest number appended that gives an unused path.
inline Path unused_path(const std::string& stem) {
  int number = 1;
  while (is_taken(text(stem, number))) ++number;
  return text(stem, number);
}

inline void make_folder(const Path& folder) {
  std::error_code error;
  if (!folder.empty()) std::filesystem::create_directories(folder, error);
  if (error) refuse_path("make the folder", folder, error);
}

inline void rename_path(const Path& from, const Path& to) {
  std::error_code error;
  std::filesystem::rename(from, to, error);
  if (error) refuse_path(text("move ", quoted_path(from), " to"), to, error);
}

/// A file with what the standard streams lack: errors that name their cause, and a sync.
class File {
 public:
  static File to_read(const Path& path) { return {path, O_RDONLY}; }
  /// These four also create the file's folder.
  static File to_write(const Path& path) { return {path, O_RDWR | O_CREAT | O_TRUNC}; }
  static File to_change(const Path& path) { return {path, O_RDWR | O_CREAT}; }
  static File to_append(const Path& path) { return {path, O_RDWR | O_CREAT | O_APPEND}; }

  /// Returns nothing if the file is there already.
  static std::optional<File> to_create(const Path& path) {
    File file(path, O_WRONLY | O_CREAT | O_EXCL);
    return file.fd_ >= 0 ? std::optional(std::move(file)) : std::nullopt;
  }

  File(File&& other) noexcept : path_(std::move(other.path_)), fd_(std::exchange(other.fd_, -1)) {}
  File& operator=(File&&) = delete;
  ~File() {
    if (fd_ >= 0) ::close(fd_);
  }

  [[nodiscard]] std::uint64_t size() const {
    struct stat status {};
    if (::fstat(fd_, &status) != 0) refuse("read");
    return static_cast<std::uint64_t>(status.st_size);
  }

  void read(std::uint64_t offset, std::span<std::byte> bytes) const {
    while (!bytes.empty()) {
      const ssize_t got = ::pread(fd_, bytes.data(), bytes.size(), static_cast<off_t>(offset));
      // File systems with checksums of their own report damage as EIO.
      if (got < 0 && errno == EIO)
        throw DamagedFile(text(quoted_path(path_), " is damaged: the disk cannot read it."));
      if (got == 0) throw DamagedFile(text(quoted_path(path_), " is cut short."));
      bytes = bytes.subspan(moved("read", got, offset));
    }
  }

  void write(std::uint64_t offset, std::span<const std::byte> bytes) const {
    while (!bytes.empty())
      bytes = bytes.subspan(
          moved("write", ::pwrite(fd_, bytes.data(), bytes.size(), static_cast<off_t>(offset)), offset));
  }

  void cut_to(std::uint64_t size) const {
    if (::ftruncate(fd_, static_cast<off_t>(size)) != 0) refuse("write");
  }

  /// Some file systems cannot sync a folder, and say so with EINVAL.
  void sync() const {
    if (::fsync(fd_) != 0 && errno != EINVAL) refuse("write");
  }

 private:
  File(Path path, int flags) : path_(std::move(path)) {
    if (flags != O_RDONLY) make_folder(path_.parent_path());
    fd_ = ::open(path_.c_str(), flags | O_CLOEXEC, 0666);
    if (fd_ < 0 && errno != EEXIST) refuse(flags == O_RDONLY ? "read" : "write");
  }

  std::size_t moved(std::string_view attempt, ssize_t result, std::uint64_t& offset) const {
    if (result < 0 && errno != EINTR) refuse(attempt);
    const std::size_t count = result < 0 ? 0 : static_cast<std::size_t>(result);
    offset += count;
    return count;
  }

  [[noreturn]] void refuse(std::string_view attempt) const {
    refuse_path(attempt, path_, {errno, std::generic_category()});
  }

  Path path_;
  int fd_ = -1;
};

inline constexpr std::string_view draft_suffix = ".gradwire-new";
/// The suffix of a `PathLock`'s file.
inline constexpr std::string_view lock_suffix = ".gradwire-lock";
/// The suffix of the file by which ranks find out whether they share a folder.
inline constexpr std::string_view probe_suffix = ".gradwire-probe";

/// `write` makes a file beside `path`, which then takes its place in one step.
inline void replace_file(const Path& path, FunctionRef<void(const Path&)> write) {
  const Path draft = Path(path) += draft_suffix;
  try {
    write(draft);
    rename_path(draft, path);
  } catch (...) {
    ::unlink(draft.c_str());
    throw;
  }
  File::to_read(std::filesystem::absolute(path).parent_path()).sync();
}

}  // namespace gradwire::detail
