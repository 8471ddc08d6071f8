#pragma once

// Weights as they are published: one safetensors file, or several and an index that says which holds what.

#include <cstddef>
#include <deque>
#include <map>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

#include "gradwire/io/folder.hpp"
#include "gradwire/io/format.hpp"
#include "gradwire/io/safetensors.hpp"

namespace gradwire::detail {

inline constexpr std::string_view index_suffix = ".index.json";
inline constexpr const char* weight_map_key = "weight_map";

class WeightFiles {
 public:
  struct Array {
    const SafetensorsReader* file;
    const StoredArray* stored;
  };

  /// `path` is a file, an index, or a folder with either.
  GRADWIRE_COLD explicit WeightFiles(const Path& path) : path_(resolve(path)) {
    is_index(path_) ? open_shards() : open(path_);
  }

  [[nodiscard]] const Path& path() const { return path_; }
  [[nodiscard]] const std::map<std::string_view, Array>& arrays() const { return arrays_; }

  /// Python's safetensors keeps one name of tied weights, and notes the others in the metadata.
  [[nodiscard]] const Array* find_tied(std::string_view name) const {
    for (const SafetensorsReader& file : files_) {
      const auto kept = arrays_.find(file.metadata(name).value_or(""));
      if (file.metadata(name) && kept != arrays_.end()) return &kept->second;
    }
    return nullptr;
  }

 private:
  static bool is_index(const Path& path) {
    std::string extension = path.extension().string();
    for (char& c : extension) c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
    return extension == ".json";
  }

  static Path resolve(const Path& path) {
    const Path folder = CheckpointFolder(path).current();
    std::error_code ignored;
    if (!is_directory(folder, ignored)) return path;
    if (is_there(folder / model_file)) return folder / model_file;
    std::vector<Path> indices = entries_of(folder);
    std::erase_if(indices, [](const Path& entry) {
      return !entry.native().ends_with(text(".safetensors", index_suffix));
    });
    if (indices.size() == 1) return indices[0];
    if (holds_checkpoint(folder))
      throw DamagedFile(text(quoted_path(folder), " has lost its ", model_file, "."));
    throw Error(text(quoted_path(folder), " has no ", model_file,
                     indices.empty() ? ", and no index of shards." : ", and several indices. Name one."));
  }

  void open(const Path& path) {
    const SafetensorsReader& file = files_.emplace_back(path);
    for (const auto& [name, array] : file.header().arrays) {
      const auto [place, is_new] = arrays_.emplace(name, Array{&file, &array});
      if (!is_new)
        refuse_index(text("both ", quoted_path(place->second.file->path()), " and ", quoted_path(path),
                          " have ", in_quotes(name)));
    }
    if (file.metadata(id_key) != files_.front().metadata(id_key))
      refuse_index(
          text(quoted_path(path), " was not saved together with ", quoted_path(files_.front().path())));
  }

  [[noreturn]] void refuse_index(std::string_view fault) const {
    throw DamagedFile(text(quoted_path(path_), " is no sound index of shards: ", fault, "."));
  }

  /// The names of the files, by tensor. Nothing else of the index is kept.
  [[nodiscard]] std::map<std::string, std::string> read_index() const {
    const File file = File::to_read(path_);
    if (file.size() > HeaderLimits::bytes)
      refuse_index(text("it has more than ", HeaderLimits::bytes, " bytes"));
    std::string words(file.size(), '\0');
    file.read(0, std::as_writable_bytes(std::span(words)));
    if (words.starts_with("\xff\xfe") || words.starts_with("\xfe\xff"))
      refuse_index("it is UTF-16, and JSON is UTF-8");
    using Json = nlohmann::json;
    std::map<std::string, std::string> shards;
    std::string section, tensor;
    std::size_t values = 0;
    const auto take = [&, this](int depth, Json::parse_event_t event, Json& value) {
      if (depth > 8 || ++values > HeaderLimits::values)
        refuse_index("it has too many values, or is nested too deeply");
      if (event == Json::parse_event_t::key) (depth == 1 ? section : tensor) = value.get<std::string>();
      if (event != Json::parse_event_t::value) return true;
      if (depth == 2 && section == weight_map_key)
        shards[tensor] = value.is_string() ? value.get<std::string>() : "";
      return true;
    };
    if (Json::parse(words, take, false).is_discarded()) refuse_index("it is not JSON");
    if (shards.empty()) refuse_index(text("it has no ", weight_map_key));
    return shards;
  }

  void open_shards() {
    std::map<std::string, const SafetensorsReader*> opened;
    for (const auto& [tensor, name] : read_index()) {
      if (name.empty() || Path(name).filename() != name || name.find('\0') != std::string::npos)
        refuse_index(
            text("it puts ", in_quotes(tensor), " into ", in_quotes(name), ", which is no file beside it"));
      const SafetensorsReader*& file = opened[name];
      if (file == nullptr) {
        open(path_.parent_path() / name);
        file = &files_.back();
      }
      if (file->find(tensor) == nullptr)
        refuse_index(text(quoted_path(file->path()), " has no tensor ", in_quotes(tensor)));
    }
  }

  Path path_;
  std::deque<SafetensorsReader> files_;
  std::map<std::string_view, Array> arrays_;
};

}  // namespace gradwire::detail
