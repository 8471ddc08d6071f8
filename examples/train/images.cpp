#include "images.hpp"

#include <random>
#include <string>

#include "../common/data_file.hpp"
#include "cifar.hpp"
#include "idx.hpp"

namespace train {

Images read_images(const std::filesystem::path& folder, Part part) {
  if (std::optional<Images> images = read_cifar(folder, part)) return std::move(*images);
  return read_idx_images(folder, part == Part::train ? "train" : "t10k");
}

Images read_inputs(const std::filesystem::path& path, const Images& like) {
  if (like.channels > 1) return read_cifar_file(path, like.classes);
  Idx idx = read_idx(path);
  if (idx.shape.size() == 2) idx.shape.insert(idx.shape.begin(), 1);
  if (idx.shape.size() != 3 || idx.shape[1] != like.height || idx.shape[2] != like.width)
    refuse(path, "does not hold images of " + std::to_string(like.height) + " x " +
                     std::to_string(like.width) + " pixels.");
  return {like.height, like.width, std::move(idx.values), std::vector<std::uint8_t>(idx.shape[0])};
}

Images synthetic_images(std::size_t count) {
  Images images{28, 28, std::vector<std::uint8_t>(count * 28 * 28), std::vector<std::uint8_t>(count)};
  std::minstd_rand random;  // NOLINT(cert-msc32-c,cert-msc51-cpp): every rank makes the same
  for (std::uint8_t& value : images.values) value = static_cast<std::uint8_t>(random());
  for (std::uint8_t& label : images.labels) label = static_cast<std::uint8_t>(random() % images.classes);
  return images;
}

}  // namespace train
