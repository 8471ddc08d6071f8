#include "idx.hpp"

#include <algorithm>
#include <array>

#include "../common/data_file.hpp"

namespace train {
namespace {

namespace fs = std::filesystem;
using std::to_string;

constexpr std::size_t most_idx_bytes = std::size_t{16} << 30U;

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
         "of the four IDX files or of CIFAR's binary version.");
}

}  // namespace

Idx read_idx(const fs::path& path) {
  DataFile reader(path);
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
    if (__builtin_mul_overflow(count, extent, &count) || count > most_idx_bytes)
      refuse(path, "is damaged or too large: its header claims more than 16 GiB.");
    idx.shape.push_back(extent);
  }
  idx.values = reader.read(count, "data");
  if (!reader.read_up_to(1).empty())
    refuse(path, "goes on after the " + to_string(count) + " bytes that its header claims.");
  return idx;
}

Images read_idx_images(const fs::path& folder, const std::string& part) {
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
  if (const std::uint8_t most = std::ranges::max(labels.values); most >= Images().classes) {
    refuse(label_path, "has the label " + to_string(most) + ", and labels go from 0 to 9.");
  }
  return {images.shape[1], images.shape[2], std::move(images.values), std::move(labels.values)};
}

}  // namespace train
