#include "cifar.hpp"

#include <string>
#include <vector>

#include "../common/data_file.hpp"

namespace train {
namespace {

/// The largest real file has 154 MB. A small gzip stream could unpack to far more.
constexpr std::size_t most_cifar_bytes = 1U << 30U;

Images no_cifar_images(std::size_t classes) { return {32, 32, {}, {}, 3, classes, 0.473f, 0.252f}; }

void append_file(const std::filesystem::path& path, Images& images) {
  const std::size_t label_bytes = images.classes == 10 ? 1 : 2, length = label_bytes + images.pixels();
  const std::size_t bytes = DataFile(path).skip_up_to(most_cifar_bytes);  // No header tells.
  if (bytes > most_cifar_bytes) refuse(path, "is too large for CIFAR: it has more than 1 GiB.");
  if (bytes == 0 || bytes % length != 0) {
    refuse(path, "is cut off, or is not of CIFAR-" + std::to_string(images.classes) + ": it has " +
                     std::to_string(bytes) + " bytes, and a record has " + std::to_string(length) + ".");
  }
  DataFile file(path);
  for (std::size_t left = bytes / length; left > 0; --left) {
    const std::vector<std::uint8_t> record = file.read(length, "next record");
    const std::uint8_t label = record[label_bytes - 1];
    if (label >= images.classes)
      refuse(path, "has the label " + std::to_string(label) + ", and labels go from 0 to " +
                       std::to_string(images.classes - 1) + ".");
    images.labels.push_back(label);
    images.values.insert(images.values.end(), &record[label_bytes], record.data() + length);
  }
}

std::filesystem::path plain_or_gzipped(const std::filesystem::path& path) {
  const std::filesystem::path gzipped = path.string() + ".gz";
  return !exists(path) && exists(gzipped) ? gzipped : path;
}

}  // namespace

Images read_cifar_file(const std::filesystem::path& path, std::size_t classes) {
  Images images = no_cifar_images(classes);
  append_file(path, images);
  return images;
}

std::optional<Images> read_cifar(const std::filesystem::path& folder, Part part) {
  for (const char* below :
       {".", "cifar-10-batches-bin", "cifar-100-binary", "cifar-10-batches-py", "cifar-100-python"}) {
    const auto file = [&](const std::string& name) {
      return plain_or_gzipped((folder / below / name).lexically_normal());
    };
    if (exists(file("test.bin")))
      return read_cifar_file(file(part == Part::train ? "train.bin" : "test.bin"), 100);
    if (exists(file("test_batch.bin"))) {
      Images images = read_cifar_file(file(part == Part::train ? "data_batch_1.bin" : "test_batch.bin"), 10);
      for (int i = 2; i <= 5 && part == Part::train; ++i)
        append_file(file("data_batch_" + std::to_string(i) + ".bin"), images);
      return images;
    }
    for (const char* pickle : {"batches.meta", "meta"}) {
      if (is_regular_file(file(pickle)))
        refuse(file(pickle), "is of CIFAR's Python version. Get the binary version.");
    }
  }
  return std::nullopt;
}

}  // namespace train
