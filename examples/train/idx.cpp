#include "idx.hpp"

#include <zlib.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <memory>
#include <stdexcept>
#include <system_error>

namespace train {
namespace {

namespace fs = std::filesystem;
using std::to_string;

[[noreturn]] void refuse(const fs::path& path, const std::string& fault) {
  throw std::runtime_error("the data file " + path.string() + " " + fault);
}

/// zlib reads plain files too.
class Reader {
 public:
  explicit Reader(const fs::path& path) : path_(path), file_(gzopen(path.c_str(), "rb"), gzclose) {
    if (!file_) refuse(path, "cannot be opened: " + std::generic_category().message(errno) + ".");
  }

  /// Fewer bytes only at the end of the file. Memory grows as they come, whatever a header claims.
  std::vector<std::uint8_t> read_up_to(std::size_t count) {
    std::vector<std::uint8_t> bytes;
    while (bytes.size() < count && gzeof(file_.get()) == 0) {
      const std::size_t had = bytes.size();
      bytes.resize(had + std::min<std::size_t>(count - had, 1U << 24U));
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

  std::vector<std::uint8_t> read(std::size_t count, const std::string& what) {
    std::vector<std::uint8_t> bytes = read_up_to(count);
    if (bytes.size() < count) {
      refuse(path_, "is cut off: it has " + to_string(bytes.size()) + " of the " + to_string(count) +
                        " bytes of its " + what + ".");
    }
    return bytes;
  }

 private:
  fs::path path_;
  std::unique_ptr<gzFile_s, int (*)(gzFile)> file_;
};

/// Some unpackers write a dot in place of the dash before "idx".
fs::path find_file(const fs::path& folder, const std::string& stem, const std::string& kind) {
  const std::array names{stem + "-" + kind, stem + "." + kind};
  for (const std::string& name : names) {
    for (const fs::path& path : {folder / name, folder / (name + ".gz")}) {
      if (fs::is_regular_file(path)) return path;
    }
  }
  refuse(folder / names[0],
         "is missing, with or without .gz. Install Debian's dataset-fashion-mnist, or give --data the folder "
         "of the four IDX files.");
}

}  // namespace

Idx read_idx(const fs::path& path) {
  Reader reader(path);
  const std::vector<std::uint8_t> magic = reader.read(4, "header");
  constexpr std::uint8_t unsigned_bytes = 0x08;
  if (magic[0] != 0 || magic[1] != 0)
    refuse(path, "is not an IDX file: it does not start with two zero bytes.");
  if (magic[2] != unsigned_bytes)
    refuse(path, "has IDX type " + to_string(magic[2]) + ", not 8 for unsigned bytes.");

  Idx idx;
  std::size_t count = 1;
  for (int dimension = 0; dimension < magic[3]; ++dimension) {
    std::size_t extent = 0;
    for (const std::uint8_t byte : reader.read(4, "header")) extent = extent << 8U | byte;
    if (__builtin_mul_overflow(count, extent, &count))
      refuse(path, "is damaged: its header claims more than 2^64 bytes.");
    idx.shape.push_back(extent);
  }
  idx.values = reader.read(count, "data");
  if (!reader.read_up_to(1).empty())
    refuse(path, "goes on after the " + to_string(count) + " bytes that its header claims.");
  return idx;
}

Images read_images(const fs::path& folder, const std::string& part) {
  const fs::path image_path = find_file(folder, part + "-images", "idx3-ubyte");
  const fs::path label_path = find_file(folder, part + "-labels", "idx1-ubyte");
  Idx images = read_idx(image_path);
  Idx labels = read_idx(label_path);
  if (images.shape.size() != 3)
    refuse(image_path, "has " + to_string(images.shape.size()) + " dimensions, and images need 3.");
  if (labels.shape.size() != 1)
    refuse(label_path, "has " + to_string(labels.shape.size()) + " dimensions, and labels need 1.");
  if (images.values.empty()) refuse(image_path, "holds no images.");
  if (labels.shape[0] != images.shape[0]) {
    refuse(label_path,
           "has " + to_string(labels.shape[0]) + " labels for " + to_string(images.shape[0]) + " images.");
  }
  if (const std::uint8_t most = std::ranges::max(labels.values); most >= Images::classes) {
    refuse(label_path, "has the label " + to_string(most) + ", and labels go from 0 to 9.");
  }
  return {images.shape[1], images.shape[2], std::move(images.values), std::move(labels.values)};
}

}  // namespace train
