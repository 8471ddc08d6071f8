#pragma once

// The binary version of CIFAR-10 and CIFAR-100 (Krizhevsky, 2009).

#include <cstddef>
#include <filesystem>
#include <optional>

#include "images.hpp"

namespace train {

/// Gzipped or plain. Of CIFAR-100's two labels it takes the fine one.
Images read_cifar_file(const std::filesystem::path& path, std::size_t classes);

/// Nothing unless the folder holds one of the two, directly or as its archive unpacks.
std::optional<Images> read_cifar(const std::filesystem::path& folder, Part part);

}  // namespace train
