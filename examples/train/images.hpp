#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <vector>

namespace train {

/// Images of one size, each as one plane of bytes after another. The defaults are Fashion-MNIST's.
struct Images {
  std::size_t height = 0, width = 0;
  std::vector<std::uint8_t> values;
  std::vector<std::uint8_t> labels;
  std::size_t channels = 1;
  std::size_t classes = 10;
  float mean = 0.286f, deviation = 0.353f;  ///< Of the pixels, on a scale of 0 to 1.

  [[nodiscard]] std::size_t size() const { return labels.size(); }
  [[nodiscard]] std::size_t pixels() const { return channels * height * width; }
  [[nodiscard]] std::span<const std::uint8_t> image(std::size_t index) const {
    return std::span(values).subspan(index * pixels(), pixels());
  }
};

enum class Part : std::uint8_t { train, test };

/// From a folder of CIFAR-10, of CIFAR-100, or laid out like MNIST. Errors name the file and the fault.
Images read_images(const std::filesystem::path& folder, Part part);

/// One file in the format of the data set `like`. Labels that it lacks are 0.
Images read_inputs(const std::filesystem::path& path, const Images& like);

/// Noise with random labels, of the size of Fashion-MNIST's images.
Images synthetic_images(std::size_t count);

}  // namespace train
