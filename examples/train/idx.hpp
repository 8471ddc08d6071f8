#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <vector>

namespace train {

/// An array of unsigned bytes in MNIST's IDX format.
struct Idx {
  std::vector<std::size_t> shape;
  std::vector<std::uint8_t> values;
};

/// Reads a gzipped or plain file. Its errors name the file and the fault.
Idx read_idx(const std::filesystem::path& path);

/// Labelled grey images.
struct Images {
  static constexpr std::size_t classes = 10;

  std::size_t height = 0, width = 0;
  std::vector<std::uint8_t> values;
  std::vector<std::uint8_t> labels;

  [[nodiscard]] std::size_t size() const { return labels.size(); }
  [[nodiscard]] std::size_t pixels() const { return height * width; }
  [[nodiscard]] std::span<const std::uint8_t> image(std::size_t index) const {
    return std::span(values).subspan(index * pixels(), pixels());
  }
};

/// Reads the part "train" or "t10k" of a folder laid out like MNIST.
Images read_images(const std::filesystem::path& folder, const std::string& part);

}  // namespace train
