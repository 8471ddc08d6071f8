#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "images.hpp"

namespace train {

/// An array of unsigned bytes in MNIST's IDX format.
struct Idx {
  std::vector<std::size_t> shape;
  std::vector<std::uint8_t> values;
};

/// Reads a gzipped or plain file. Its errors name the file and the fault.
Idx read_idx(const std::filesystem::path& path);

/// Reads the part "train" or "t10k" of a folder laid out like MNIST.
Images read_idx_images(const std::filesystem::path& folder, const std::string& part);

}  // namespace train
