#pragma once

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <optional>
#include <string>
#include <system_error>
#include <utility>

#include "gradwire/io/file.hpp"

namespace gradwire::detail {

/// Keeps other processes from writing to a file or a folder, by a POSIX record lock on a file of its own.
///
/// Such a lock belongs to the process: it ends when that dies, a forked child does not inherit it, and it
/// works across the hosts of a network file system. Two objects in one process never exclude each other, and
/// the `release` of one ends the lock of both, so a writer locks again before each write.
class PathLock {
 public:
  /// `guarded` is the path that messages name.
  PathLock(Path guarded, Path lock_file) : guarded_(std::move(guarded)), file_(std::move(lock_file)) {}
  PathLock(const PathLock&) = delete;
  PathLock& operator=(const PathLock&) = delete;
  ~PathLock() { release(); }

  /// Throws if another process has the lock. Returns a warning if there can be no lock, as on some file
  /// systems.
  [[nodiscard]] std::optional<std::string> acquire() {
    make_folder(file_.parent_path());
    const int error = lock();
    if (error == EAGAIN) {
      throw Error(text("another job is writing to ", quoted_path(guarded_),
                       ". Give each job a path of its own, or end the other one."));
    }
    if (error == 0) return std::nullopt;
    return text("cannot lock ", quoted_path(file_), ": ", std::generic_category().message(error),
                ". A second job that writes to ", quoted_path(guarded_), " would not be refused.");
  }

  /// Locks again for a job that has acquired the lock before. The job goes on even if the lock is taken,
  /// since a dismissed rank 0 may still hold it.
  void renew() { static_cast<void>(lock()); }

  /// Releases the lock and removes its file, unless another process holds it, as the parent of a forked child
  /// does.
  void release() {
    if (fd_ >= 0 && lock_open_file() != EAGAIN && is_linked()) ::unlink(file_.c_str());
    close();
  }

 private:
  /// Returns 0, EAGAIN if the lock is taken, or another errno.
  int lock() {
    for (int tries = 0; tries < 10; ++tries, close()) {  // The last holder may have removed the open file.
      if (fd_ < 0) fd_ = ::open(file_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666);
      if (fd_ < 0) return errno;
      const int error = lock_open_file();
      if (is_linked()) return error;
    }
    return ESTALE;
  }

  [[nodiscard]] int lock_open_file() const {
    struct flock whole {};
    whole.l_type = F_WRLCK;
    if (::fcntl(fd_, F_SETLK, &whole) == 0) return 0;
    return errno == EACCES ? EAGAIN : errno;
  }

  [[nodiscard]] bool is_linked() const {
    struct stat open {};
    struct stat named {};
    return ::fstat(fd_, &open) == 0 && ::stat(file_.c_str(), &named) == 0 && open.st_ino == named.st_ino;
  }

  void close() {
    if (fd_ >= 0) ::close(std::exchange(fd_, -1));
  }

  Path guarded_, file_;
  int fd_ = -1;
};

}  // namespace gradwire::detail
