#pragma once

// The safetensors format: the length of a JSON header, that header, and the arrays end to end. gradwire's
// files add a format version and a checksum of each array to the header's metadata.

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "gradwire/core/buffer.hpp"
#include "gradwire/core/range.hpp"
#include "gradwire/core/shape.hpp"
#include "gradwire/io/crc32c.hpp"
#include "gradwire/io/file.hpp"

namespace gradwire::detail {

inline constexpr std::string_view format_version = "1";
inline constexpr const char* version_key = "gradwire.version";
inline constexpr const char* header_key = "gradwire.header";
inline constexpr const char* metadata_key = "__metadata__";
inline constexpr std::uint64_t longest_header = 100'000'000;
/// Files move in pieces that stay in the cache between the checksum and the copy.
inline constexpr std::size_t file_chunk_bytes = 512 << 10;

inline constexpr std::array<std::string_view, 12> stored_type_names{
    "U8", "U16", "U32", "U64", "I8", "I16", "I32", "I64", "F16", "BF16", "F32", "F64"};

using Metadata = std::map<std::string, std::string, std::less<>>;

inline std::string checksum_key(std::string_view name) { return text("crc32c:", name); }

/// Of one width, so that a header's length is known before its checksums are.
inline std::string checksum_text(std::uint32_t checksum) {
  std::string digits = text(checksum);
  return digits.insert(0, 10 - digits.size(), '0');
}

/// Calls `use(first, count)` on consecutive chunks of so many elements of any type.
inline void for_each_chunk(std::size_t count, std::size_t element_bytes,
                           FunctionRef<void(std::size_t, std::size_t)> use) {
  const std::size_t length = file_chunk_bytes / element_bytes;
  for (std::size_t first = 0; first < count; first += length) use(first, std::min(length, count - first));
}

struct StoredArray {
  std::string name;
  std::optional<DType> type;  ///< Unset for one that gradwire has not, such as 8-bit floats.
  Shape shape;
  Range bytes{};  ///< After the header.

  [[nodiscard]] std::size_t size() const { return element_count(shape).value_or(0); }
};

/// Of all that a header says but where the arrays lie. Every format version computes it alike, so that a
/// newer file can be told from a damaged one.
inline std::string header_checksum(nlohmann::json header) {
  header[metadata_key].erase(header_key);
  for (nlohmann::json& entry : header) entry.erase("data_offsets");
  return checksum_text(crc32c(bytes_in(header.dump())));
}

/// Checks all of a file's header before anything is read.
class SafetensorsReader {
 public:
  GRADWIRE_COLD explicit SafetensorsReader(const Path& path) : file_(File::to_read(path)) {
    const nlohmann::json header = read_header();
    for (const auto& item : header.items())
      item.key() == metadata_key ? take_metadata(item.value()) : take_array(item.key(), item.value());
    require_no_gaps();
    if ((metadata(header_key) || metadata(version_key) == format_version) &&
        metadata(header_key) != header_checksum(header))
      refuse("its header does not match its checksum");
    if (const auto version = metadata(version_key); version && version != format_version) {
      throw Error(text(quoted_path(path), " has format version ", in_quotes(*version),
                       ", and this gradwire reads ", format_version, ". Use a newer one."));
    }
  }

  [[nodiscard]] const Path& path() const { return file_.path(); }
  [[nodiscard]] const std::map<std::string, StoredArray, std::less<>>& arrays() const { return arrays_; }

  [[nodiscard]] const StoredArray* find(std::string_view name) const {
    const auto found = arrays_.find(name);
    return found == arrays_.end() ? nullptr : &found->second;
  }

  [[nodiscard]] std::optional<std::string_view> metadata(std::string_view key) const {
    const auto found = metadata_.find(key);
    return found == metadata_.end() ? std::nullopt : std::optional<std::string_view>(found->second);
  }

  /// `to` has the array's type.
  void read(const StoredArray& array, std::size_t first, View to) const {
    file_.read(data_start_ + array.bytes.begin + first * size_of(to.type()), to.bytes());
  }

  /// Compares every array with its checksum, in a file of gradwire's. Returns the checksum of those.
  GRADWIRE_COLD std::uint32_t verify() const {  // NOLINT(modernize-use-nodiscard)
    if (!metadata(version_key)) return 0;
    const Buffer<std::byte> room = allocate_on_host<std::byte>(file_chunk_bytes);
    std::uint32_t of_all = 0;
    for (const auto& entry : arrays_) {
      const StoredArray& array = entry.second;
      std::uint32_t checksum = 0;
      for_each_chunk(array.bytes.size(), 1, [&](std::size_t first, std::size_t count) {
        read(array, first, room.span().first(count));
        checksum = crc32c(room.span().first(count), checksum);
      });
      if (metadata(checksum_key(array.name)) != checksum_text(checksum))
        refuse(array.name, "does not match its checksum");
      of_all = crc32c(bytes_in(checksum_text(checksum)), of_all);
    }
    return of_all;
  }

  [[noreturn]] void refuse(std::string_view fault) const {
    throw DamagedFile(text(quoted_path(path()), " is damaged, or is no safetensors file: ", fault, "."));
  }

 private:
  [[noreturn]] void refuse(std::string_view name, std::string_view fault) const {
    throw DamagedFile(text(quoted_path(path()), " is damaged: tensor ", in_quotes(name), " ", fault, "."));
  }

  nlohmann::json read_header() {
    const std::uint64_t size = file_.size();
    std::uint64_t length = 0;
    if (size < sizeof length) refuse(text("it has only ", size, " bytes"));
    file_.read(0, std::as_writable_bytes(std::span(&length, 1)));
    if (length > std::min(longest_header, size - sizeof length))
      refuse(text("it has ", size, " bytes and claims a header of ", length));
    std::string words(length, ' ');
    file_.read(sizeof length, std::as_writable_bytes(std::span(words)));
    data_start_ = sizeof length + length;
    nlohmann::json header = nlohmann::json::parse(words, nullptr, false);
    if (!header.is_object()) refuse("its header is not a JSON object");
    return header;
  }

  void take_metadata(const nlohmann::json& entries) {
    if (entries.is_null()) return;
    for (const auto& item : entries.items()) {
      if (!entries.is_object() || !item.value().is_string()) refuse("its metadata is not a map of strings");
      metadata_[item.key()] = item.value().get<std::string>();
    }
  }

  void take_array(const std::string& name, const nlohmann::json& entry) {
    const auto numbers = [&](const char* key) {
      if (!entry.contains(key) || !entry[key].is_array()) refuse(name, text("has no ", key));
      std::vector<std::uint64_t> values;
      for (const nlohmann::json& value : entry[key]) {
        if (!value.is_number_unsigned()) refuse(name, text("has a bad number in its ", key));
        values.push_back(value.get<std::uint64_t>());
      }
      return values;
    };
    // Copying and printing JSON recurse, so deep nesting would overrun the stack.
    for (const nlohmann::json& field : entry) {
      for (const nlohmann::json& value : field) {
        if (value.is_structured()) refuse(name, "has a field that is nested too deeply");
      }
    }
    const Shape shape = numbers("shape");
    const std::vector<std::uint64_t> offsets = numbers("data_offsets");
    if (offsets.size() != 2 || offsets[0] > offsets[1]) refuse(name, "has bad data_offsets");
    if (!entry.contains("dtype") || !entry["dtype"].is_string()) refuse(name, "has no dtype");
    const StoredArray array{
        name, type_named(entry["dtype"].get<std::string>()), shape, {offsets[0], offsets[1]}};
    const std::size_t width = size_of(array.type.value_or(DType::u8));
    if (!element_count(shape) ||
        (array.type && (array.bytes.size() % width != 0 || array.bytes.size() / width != array.size())))
      refuse(name, text("has ", array.bytes.size(), " bytes, which do not fit its shape ", describe(shape)));
    arrays_.emplace(name, array);
  }

  static std::optional<DType> type_named(std::string_view name) {
    const auto* const found = std::ranges::find(stored_type_names, name == "BOOL" ? "U8" : name);
    if (found == stored_type_names.end()) return std::nullopt;
    return static_cast<DType>(found - stored_type_names.begin());
  }

  /// This also finds a name that stands twice, since the first of the two has been dropped.
  void require_no_gaps() const {
    std::multimap<std::pair<std::size_t, std::size_t>, std::string_view> by_place;
    for (const auto& [name, array] : arrays_)
      by_place.emplace(std::pair(array.bytes.begin, array.bytes.end), name);
    const std::uint64_t size = file_.size() - data_start_;
    std::size_t end = 0;
    for (const auto& [place, name] : by_place) {
      if (place.first != end) refuse(name, place.first < end ? "overlaps another" : "comes after a gap");
      if (place.second > size) refuse(name, "reaches past the end of the file, which may be cut short");
      end = place.second;
    }
    if (end != size) refuse(text(size - end, " bytes follow its last tensor"));
  }

  File file_;
  std::uint64_t data_start_ = 0;
  std::map<std::string, StoredArray, std::less<>> arrays_;
  Metadata metadata_;
};

/// Takes each array from its start to its end, in pieces, and the arrays in any order.
class SafetensorsWriter {
 public:
  GRADWIRE_COLD SafetensorsWriter(const Path& path, std::span<const StoredArray> arrays,
                                  Metadata metadata = {})
      : file_(File::to_write(path)), metadata_(std::move(metadata)) {
    metadata_[version_key] = format_version;
    metadata_["format"] = "pt";  // Without it, some readers refuse to take the names for PyTorch's.
    std::size_t end = 0;
    for (const std::size_t width : {8U, 4U, 2U, 1U}) {  // So that each lies on a multiple of its width.
      for (StoredArray array : arrays) {
        if (size_of(array.type.value()) != width) continue;
        require_storable(array.name);
        array.bytes = {end, end + array.size() * width};
        end = array.bytes.end;
        arrays_.emplace(array.name, Growing{array});
      }
    }
    data_start_ = header().size();
  }

  void append(std::string_view name, std::span<const std::byte> bytes) {
    Growing& growing = arrays_.find(name)->second;
    growing.checksum = crc32c(bytes, growing.checksum);
    file_.write(data_start_ + growing.array.bytes.begin + growing.written, bytes);
    growing.written += bytes.size();
  }

  /// Writes the header and syncs. Returns what `SafetensorsReader::verify` will.
  GRADWIRE_COLD std::uint32_t finish() {
    std::uint32_t of_all = 0;
    for (const auto& [name, growing] : arrays_) {
      if (growing.written != growing.array.bytes.size())
        throw Error(text(in_quotes(name), " changed its length while it was saved."));
      of_all = crc32c(bytes_in(checksum_text(growing.checksum)), of_all);
    }
    file_.write(0, bytes_in(header()));
    file_.sync();
    return of_all;
  }

 private:
  struct Growing {
    StoredArray array;
    std::size_t written = 0;
    std::uint32_t checksum = 0;
  };

  static void require_storable(const std::string& name) {
    const nlohmann::json json = name;
    if (name != metadata_key && json.dump(-1, ' ', false, nlohmann::json::error_handler_t::ignore) ==
                                    json.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace))
      return;
    throw InvalidArgument(text("safetensors cannot hold the name ", in_quotes(name),
                               ". It must be UTF-8, and not ", metadata_key, "."));
  }

  /// With its length in front, and padded to a multiple of 8 bytes.
  [[nodiscard]] std::string header() const {
    nlohmann::json json;
    for (const auto& [key, value] : metadata_) json[metadata_key][key] = value;
    for (const auto& [name, growing] : arrays_) {
      const StoredArray& array = growing.array;
      json[name] = {{"dtype", stored_type_names.at(static_cast<std::size_t>(array.type.value()))},
                    {"shape", array.shape.extents()},
                    {"data_offsets", std::array{array.bytes.begin, array.bytes.end}}};
      json[metadata_key][checksum_key(name)] = checksum_text(growing.checksum);
    }
    const std::string checksum = header_checksum(json);
    json[metadata_key][header_key] = checksum;
    std::string words = json.dump();
    words.resize(round_up(words.size(), 8), ' ');
    const std::uint64_t length = words.size();
    if (length > longest_header)
      throw InvalidArgument(text("safetensors cannot hold ", arrays_.size(), " arrays with such names."));
    return words.insert(0, reinterpret_cast<const char*>(&length), sizeof length);
  }

  File file_;
  Metadata metadata_;
  std::map<std::string, Growing, std::less<>> arrays_;
  std::size_t data_start_ = 0;
};

}  // namespace gradwire::detail
