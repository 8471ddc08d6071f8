#pragma once

#include <filesystem>
#include <fstream>
#include <gradwire/core/error.hpp>
#include <iterator>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace gw = gradwire;

namespace fuzz {

using Seeds = std::vector<std::string>;

/// An exception that leaves `parse` is a finding, as is a sanitizer's report.
struct Target {
  Seeds (*seeds)();
  void (*parse)(std::string_view input);
};

inline void require(bool holds, const char* what) {
  if (!holds) throw std::logic_error(what);
}

inline void write(const std::filesystem::path& path, std::string_view bytes) {
  std::ofstream(path, std::ios::binary) << bytes;
}

inline std::string read(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

}  // namespace fuzz
