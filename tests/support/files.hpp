#pragma once

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <gradwire/io.hpp>
#include <iterator>
#include <mutex>
#include <set>
#include <string>

#include "support/training.hpp"

namespace test {

namespace fs = std::filesystem;

/// A temporary folder. Only rank 0 has one: the others get a path that cannot be used, as on another host.
class Folder {
 public:
  explicit Folder(int rank = 0) : own_(rank == 0) {
    std::string name = (fs::temp_directory_path() / "gradwire-test-XXXXXX").string();
    path_ = own_ ? mkdtemp(name.data()) : "/dev/null/elsewhere";
  }
  Folder(const Folder&) = delete;
  Folder& operator=(const Folder&) = delete;
  ~Folder() {
    std::error_code ignored;
    if (own_) fs::remove_all(path_, ignored);
  }

  [[nodiscard]] const fs::path& path() const { return path_; }
  fs::path operator/(const fs::path& name) const { return path_ / name; }

 private:
  bool own_;
  fs::path path_;
};

inline std::string text_of(const fs::path& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

inline void write_text(const fs::path& path, const std::string& text) {
  std::ofstream(path, std::ios::binary) << text;
}

/// Keeps the warnings of all ranks.
class WarningLog {
 public:
  [[nodiscard]] gw::BackendOptions options(double timeout = 60) {
    return {.timeout = gw::Seconds(timeout), .log = [this](std::string_view warning) {
              const std::scoped_lock lock(mutex_);
              (all_ += warning) += '\n';
            }};
  }

  /// Returns those since the last call.
  std::string take() {
    const std::scoped_lock lock(mutex_);
    return std::exchange(all_, "");
  }

 private:
  std::mutex mutex_;
  std::string all_;
};

inline bool says(const std::string& text, std::string_view words) {
  return text.find(words) != std::string::npos;
}

using Names = std::set<std::string>;

inline Names names_in(const fs::path& folder) {
  Names names;
  for (const auto& entry : fs::directory_iterator(folder)) names.insert(entry.path().filename().string());
  return names;
}

}  // namespace test
