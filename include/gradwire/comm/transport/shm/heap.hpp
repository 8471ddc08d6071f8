#pragma once

// Memory that other processes of this host can map. It is a file without a name, so it is not limited by
// /dev/shm and leaves nothing behind. Pages are reserved before use, so a shortage is an error, not a SIGBUS.

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <system_error>
#include <utility>

#include "gradwire/comm/posix/after_fork.hpp"
#include "gradwire/core/error.hpp"
#include "gradwire/core/range.hpp"

namespace gradwire::detail {

/// How another process finds a heap. The file's identity guards against a `process` of another namespace.
struct HeapAddress {
  std::int64_t process = 0;
  std::int64_t descriptor = -1;
  std::uint64_t device = 0;
  std::uint64_t inode = 0;
  std::uint64_t bytes = 0;
};

GRADWIRE_COLD inline void check_system(bool succeeded, std::string_view what) {
  if (!succeeded) throw Error(text("cannot ", what, ": ", std::generic_category().message(errno), "."));
}

/// An open file, mapped whole.
class MappedFile {
 public:
  explicit MappedFile(int descriptor) : descriptor_(descriptor) {}
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;
  ~MappedFile() {
    if (!bytes_.empty()) munmap(bytes_.data(), bytes_.size());
    close_descriptor();
  }

  /// Another process's heap.
  GRADWIRE_COLD explicit MappedFile(const HeapAddress& heap) : MappedFile(open_heap(heap)) {
    map(heap.bytes);
    close_descriptor();
  }

  GRADWIRE_COLD void map(std::size_t length) {
    void* const first = mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor_, 0);
    check_system(first != MAP_FAILED, "map shared memory");
    bytes_ = {static_cast<std::byte*>(first), length};
    keep_out_of_core_dumps();
  }

  /// From now on, what this process writes stays its own.
  void stop_sharing() const {
    static_cast<void>(mmap(bytes_.data(), bytes_.size(), PROT_READ | PROT_WRITE,
                           MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE, descriptor_, 0));
    keep_out_of_core_dumps();
  }

  [[nodiscard]] int descriptor() const { return descriptor_; }
  [[nodiscard]] std::span<std::byte> bytes() const { return bytes_; }

 private:
  static int open_heap(const HeapAddress& heap) {
    const std::string path = text("/proc/", heap.process, "/fd/", heap.descriptor);
    struct stat file {};
    check_system(stat(path.c_str(), &file) == 0, text("find ", path));
    if (file.st_dev != heap.device || file.st_ino != heap.inode)
      throw Error(text(path, " is another process's, so the ranks have different process namespaces."));
    const int descriptor = open(path.c_str(), O_RDWR | O_CLOEXEC);
    check_system(descriptor >= 0, text("open ", path));
    return descriptor;
  }

  /// A core dump would fill all its holes.
  void keep_out_of_core_dumps() const {
#ifdef __linux__
    madvise(bytes_.data(), bytes_.size(), MADV_DONTDUMP);
#endif
  }

  void close_descriptor() {
    if (descriptor_ >= 0) close(std::exchange(descriptor_, -1));
  }

  int descriptor_;
  std::span<std::byte> bytes_;
};

/// This process's heap. It is as long as the host's memory, and takes only what is reserved.
class Heap {
 public:
  /// Each of the host's `ranks` processes maps the heaps of all.
  GRADWIRE_COLD explicit Heap(std::size_t ranks) : file_(create_file()) {
    const auto memory = static_cast<std::uint64_t>(sysconf(_SC_PHYS_PAGES)) * page();
    const std::uint64_t addresses = std::min(limit(RLIMIT_AS), std::uint64_t{1} << 46U) / 4 / ranks;
    const std::size_t length = std::min({memory, addresses, limit(RLIMIT_FSIZE)}) / page() * page();
    if (length < least_bytes)
      throw Error(text("ulimit -f or -v leaves only ", length, " bytes for shared memory."));
    check_system(ftruncate(file_.descriptor(), static_cast<off_t>(length)) == 0, "size shared memory");
    file_.map(length);
    after_fork_.emplace([this] {
      // In a grandchild it is private already, and holds what the child has written.
      if (!std::exchange(forked_, true)) file_.stop_sharing();
    });
  }

  GRADWIRE_COLD [[nodiscard]] HeapAddress address() const {
    struct stat file {};
    check_system(fstat(file_.descriptor(), &file) == 0, "identify shared memory");
    return {getpid(), file_.descriptor(), file.st_dev, file.st_ino, file_.bytes().size()};
  }

  [[nodiscard]] std::byte* at(std::size_t offset) const { return file_.bytes().data() + offset; }

  [[nodiscard]] std::optional<std::size_t> offset_of(std::span<const std::byte> bytes) const {
    if (!overlap(bytes, file_.bytes())) return std::nullopt;
    return static_cast<std::size_t>(bytes.data() - at(0));
  }

  /// Returns the offset of the first gap that is long enough.
  GRADWIRE_COLD std::size_t reserve(std::size_t bytes) {
    if (forked_) throw Error("a child of fork has no shared memory of its own.");
    const std::size_t length = round_up(std::max<std::size_t>(bytes, 1), page());
    const std::scoped_lock lock(mutex_);
    std::size_t offset = 0;
    for (const auto& [begin, taken] : reserved_) {
      if (begin - offset >= length) break;
      offset = begin + taken;
    }
    const std::string what = text("reserve ", bytes, " bytes of shared memory");
    if (length > file_.bytes().size() - offset)
      throw Error(text("cannot ", what, ": this rank may have ", file_.bytes().size(), " in all."));
    if (!provide_pages(offset, length, true)) {
      const int cause = errno;
      provide_pages(offset, length, false);
      errno = cause;
      check_system(false, what);
    }
    reserved_.emplace(offset, length);
    return offset;
  }

  GRADWIRE_COLD void release(std::size_t offset) {
    if (forked_) return;  // A child of fork would clear its parent's memory.
    const std::scoped_lock lock(mutex_);
    provide_pages(offset, reserved_.extract(offset).mapped(), false);
  }

 private:
  static constexpr std::size_t least_bytes = 16 << 20;

  static std::size_t page() { return static_cast<std::size_t>(sysconf(_SC_PAGESIZE)); }

  static std::uint64_t limit(decltype(RLIMIT_AS) resource) {
    rlimit limits{};
    check_system(getrlimit(resource, &limits) == 0, "read a limit of this process");
    return limits.rlim_cur;
  }

#ifdef __linux__
  static int create_file() {
    const int descriptor = memfd_create("gradwire", MFD_CLOEXEC);
    check_system(descriptor >= 0, "create shared memory");
    return descriptor;
  }

  /// In steps, since a signal undoes a whole call, and a profiler's could do so for ever.
  // NOLINTNEXTLINE(modernize-use-nodiscard): pages that cannot be given back stay until the heap ends
  bool provide_pages(std::size_t offset, std::size_t length, bool present) const {
    const int mode = present ? 0 : FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE;
    for (std::size_t done = 0; done < length;) {
      const std::size_t step = std::min<std::size_t>(length - done, 1 << 20);
      if (fallocate(file_.descriptor(), mode, static_cast<off_t>(offset + done), static_cast<off_t>(step)) ==
          0) {
        done += step;
      } else if (errno != EINTR) {
        return false;
      }
    }
    return true;
  }
#else
  static int create_file() { throw Error("sharing memory needs Linux."); }
  bool provide_pages(std::size_t /*offset*/, std::size_t /*length*/, bool /*present*/) const { return false; }
#endif

  MappedFile file_;
  bool forked_ = false;
  std::optional<AfterFork> after_fork_;
  std::mutex mutex_;
  std::map<std::size_t, std::size_t> reserved_;  ///< Lengths by offset.
};

}  // namespace gradwire::detail
