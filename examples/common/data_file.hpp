#pragma once

#include <zlib.h>

#include <algorithm>
#include <cerrno>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <stdexcept>
#include <string>
#include <system_error>
#include <vector>

namespace train {

[[noreturn]] inline void refuse(const std::filesystem::path& path, const std::string& fault) {
  throw std::runtime_error("the data file " + path.string() + " " + fault);
}

/// zlib reads plain files too.
class DataFile {
 public:
  explicit DataFile(const std::filesystem::path& path)
      : path_(path), file_(gzopen(path.c_str(), "rb"), gzclose) {
    if (!file_) refuse(path, "cannot be opened: " + std::generic_category().message(errno) + ".");
  }

  /// Fewer bytes only at the end of the file. Memory grows as they come, whatever a header claims.
  std::vector<std::uint8_t> read_up_to(std::size_t count) {
    std::vector<std::uint8_t> bytes;
    while (bytes.size() < count && gzeof(file_.get()) == 0) {
      const std::size_t had = bytes.size();
      bytes.resize(had + std::min(count - had, piece_bytes));
      const int got = gzread(file_.get(), &bytes[had], static_cast<unsigned>(bytes.size() - had));
      int status = Z_OK;
      gzerror(file_.get(), &status);
      if (status == Z_BUF_ERROR) refuse(path_, "is cut off: its gzip stream ends early.");
      if (status == Z_ERRNO) refuse(path_, "cannot be read: " + std::generic_category().message(errno) + ".");
      if (got < 0) refuse(path_, "is damaged: its gzip stream is not valid.");
      bytes.resize(had + static_cast<std::size_t>(got));
    }
    return bytes;
  }

  /// Returns how many bytes were left, or some number above `most`. It keeps none of them.
  std::size_t skip_up_to(std::size_t most) {
    std::size_t count = 0;
    while (count <= most && gzeof(file_.get()) == 0) count += read_up_to(piece_bytes).size();
    return count;
  }

  std::vector<std::uint8_t> read(std::size_t count, const std::string& what) {
    std::vector<std::uint8_t> bytes = read_up_to(count);
    if (bytes.size() < count) {
      refuse(path_, "is cut off: it has " + std::to_string(bytes.size()) + " of the " +
                        std::to_string(count) + " bytes of its " + what + ".");
    }
    return bytes;
  }

 private:
  static constexpr std::size_t piece_bytes = 32U << 10U;

  std::filesystem::path path_;
  std::unique_ptr<gzFile_s, int (*)(gzFile)> file_;
};

}  // namespace train
