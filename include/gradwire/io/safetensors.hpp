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
#include "gradwire/core/copy.hpp"
#include "gradwire/core/range.hpp"
#include "gradwire/core/shape.hpp"
#include "gradwire/io/crc32c.hpp"
#include "gradwire/io/safetensors_header.hpp"

namespace gradwire::detail {

/// The format version that is written. Every earlier version is read too.
inline constexpr int format_version = 2;
inline constexpr const char* version_key = "gradwire.version";
inline constexpr const char* header_key = "gradwire.header";
/// Files move in pieces that stay in the cache between the checksum and the copy.
inline constexpr std::size_t file_chunk_bytes = 512 << 10;

inline std::string checksum_key(std::string_view name) { return text("crc32c:", name); }

/// Formats a checksum at a fixed width, so that a header's length is known before its checksums are.
inline std::string checksum_text(std::uint32_t checksum) {
  std::string digits = text(checksum);
  return digits.insert(0, 10 - digits.size(), '0');
}

/// Calls `use(first, count)` on consecutive chunks of an array of `count` elements.
inline void for_each_chunk(std::size_t count, std::size_t element_bytes,
                           FunctionRef<void(std::size_t, std::size_t)> use) {
  const std::size_t length = file_chunk_bytes / element_bytes;
  for (std::size_t first = 0; first < count; first += length) use(first, std::min(length, count - first));
}

/// The checksum of a header as compact JSON with sorted keys, without the offsets and this checksum itself.
/// Every format version computes it alike, so that a newer file can be told from a damaged one.
GRADWIRE_COLD inline std::string header_checksum(const SafetensorsHeader& header) {
  std::uint32_t checksum = 0;
  const auto put = [&](std::string_view words) { checksum = crc32c(bytes_in(words), checksum); };
  const auto put_string = [&](const char* before, const std::string& words) {
    const auto is_escaped = [](unsigned char c) { return c < ' ' || c == '"' || c == '\\'; };
    put(before);
    put(std::ranges::any_of(words, is_escaped) ? nlohmann::json(words).dump() : '"' + words + '"');
  };
  const auto put_array = [&](const char* before, const StoredArray& array) {
    put_string(before, array.name);
    put_string(R"(:{"dtype":)", array.type_name);
    std::string shape = describe(array.shape);
    std::erase(shape, ' ');
    put(R"(,"shape":)" + shape + "}");
  };
  const auto after_metadata = header.arrays.lower_bound(metadata_key);
  const char* separator = "{";
  for (auto entry = header.arrays.begin(); entry != after_metadata; ++entry)
    put_array(std::exchange(separator, ","), entry->second);
  put_string(std::exchange(separator, ""), metadata_key);
  put(":{");
  for (const auto& [key, value] : header.metadata) {
    if (key == header_key) continue;
    put_string(std::exchange(separator, ","), key);
    put_string(":", value);
  }
  put("}");
  for (auto entry = after_metadata; entry != header.arrays.end(); ++entry) put_array(",", entry->second);
  put("}");
  return checksum_text(checksum);
}

/// Checks all of a file's header before anything is read.
class SafetensorsReader {
 public:
  GRADWIRE_COLD explicit SafetensorsReader(const Path& path) : file_(File::to_read(path)) {
    read_header();
    require_no_gaps();
    for (int known = 1; known <= format_version; ++known) {
      if (metadata(version_key) == text(known)) version_ = known;
    }
    if ((metadata(header_key) || version_ > 0) && metadata(header_key) != header_checksum(header_))
      refuse("its header does not match its checksum");
    if (const auto version = metadata(version_key); version && version_ == 0) {
      throw Error(text(quoted_path(path), " has format version ", in_quotes(version->substr(0, 20)),
                       ", and this gradwire reads up to ", format_version, ". Use a newer one."));
    }
  }

  [[nodiscard]] const Path& path() const { return file_.path(); }
  /// The format version, or 0 for a file that is not gradwire's.
  [[nodiscard]] int version() const { return version_; }
  [[nodiscard]] const std::map<std::string, StoredArray, std::less<>>& arrays() const {
    return header_.arrays;
  }

  [[nodiscard]] const StoredArray* find(std::string_view name) const {
    const auto found = arrays().find(name);
    return found == arrays().end() ? nullptr : &found->second;
  }

  [[nodiscard]] std::optional<std::string_view> metadata(std::string_view key) const {
    const auto found = header_.metadata.find(key);
    return found == header_.metadata.end() ? std::nullopt : std::optional<std::string_view>(found->second);
  }

  /// Reads a part of an array into `to`, which must have the array's type.
  void read(const StoredArray& array, std::size_t first, View to) const {
    file_.read(data_start_ + array.bytes.begin + first * size_of(to.type()), to.bytes());
  }

  /// Compares every array of a file that gradwire wrote with its checksum. Returns the checksum of all those
  /// checksums.
  GRADWIRE_COLD std::uint32_t verify() const {  // NOLINT(modernize-use-nodiscard)
    if (version_ == 0) return 0;
    const Buffer<std::byte> room = allocate_on_host<std::byte>(file_chunk_bytes);
    std::uint32_t of_all = 0;
    for (const auto& entry : arrays()) {
      const StoredArray& array = entry.second;
      std::uint32_t checksum = 0;
      for_each_chunk(array.bytes.size(), 1, [&, this](std::size_t first, std::size_t count) {
        read(array, first, room.span().first(count));
        checksum = crc32c(room.span().first(count), checksum);
      });
      if (metadata(checksum_key(array.name)) != checksum_text(checksum))
        refuse(array.name, "does not match its checksum");
      of_all = crc32c(bytes_in(checksum_text(checksum)), of_all);
    }
    return of_all;
  }

  [[noreturn]] void refuse(std::string_view fault) const { refuse_file(path(), fault); }

 private:
  [[noreturn]] void refuse(std::string_view name, std::string_view fault) const {
    refuse_tensor(path(), name, fault);
  }

  void read_header() {
    const std::uint64_t size = file_.size();
    std::uint64_t length = 0;
    if (size < sizeof length) refuse(text("it has only ", size, " bytes"));
    file_.read(0, std::as_writable_bytes(std::span(&length, 1)));
    if (length > size - sizeof length)
      refuse(text("it has ", size, " bytes and claims a header of ", length));
    data_start_ = sizeof length + length;
    header_ = HeaderParser::parse(path(), length, [&](std::uint64_t offset, std::span<std::byte> bytes) {
      file_.read(sizeof length + offset, bytes);
    });
  }

  /// This also finds a duplicate name, since the parser has dropped the first of the two arrays.
  void require_no_gaps() const {
    std::vector<std::pair<std::pair<std::size_t, std::size_t>, const StoredArray*>> by_place;
    by_place.reserve(arrays().size());
    for (const auto& [name, array] : arrays())
      by_place.emplace_back(std::pair(array.bytes.begin, array.bytes.end), &array);
    std::ranges::stable_sort(by_place, [](const auto& a, const auto& b) { return a.first < b.first; });
    const std::uint64_t size = file_.size() - data_start_;
    std::size_t end = 0;
    for (const auto& [place, array] : by_place) {
      if (place.first != end)
        refuse(array->name, place.first < end ? "overlaps another" : "comes after a gap");
      if (place.second > size)
        refuse(array->name, "reaches past the end of the file, which may be cut short");
      end = place.second;
    }
    if (end != size) refuse(text(size - end, " bytes follow its last tensor"));
  }

  File file_;
  std::uint64_t data_start_ = 0;
  SafetensorsHeader header_;
  int version_ = 0;
};

/// Writes a safetensors file. Each array comes in pieces from its start to its end, and the arrays may come
/// in any order.
class SafetensorsWriter {
 public:
  GRADWIRE_COLD SafetensorsWriter(const Path& path, std::span<const StoredArray> arrays,
                                  Metadata metadata = {})
      : file_(File::to_write(path)), header_{{}, std::move(metadata)} {
    header_.metadata[version_key] = text(format_version);
    // Without this, some readers refuse to take the names for PyTorch's.
    header_.metadata["format"] = "pt";
    std::size_t end = 0;
    // The widest come first, so that each array is aligned.
    for (const std::size_t width : {8U, 4U, 2U, 1U}) {
      for (StoredArray array : arrays) {
        if (size_of(array.type.value()) != width) continue;
        require_storable(array.name);
        array.type_name = stored_type_names.at(static_cast<std::size_t>(array.type.value()));
        array.bytes = {end, end + array.size() * width};
        end = array.bytes.end;
        arrays_.emplace(array.name, Growing{array.bytes});
        header_.arrays.emplace(array.name, array);
      }
    }
    const std::string words = header();
    require_readable(std::string_view(words).substr(sizeof(std::uint64_t)));
    data_start_ = words.size();
  }

  void append(std::string_view name, std::span<const std::byte> bytes) {
    Growing& growing = arrays_.find(name)->second;
    growing.checksum = crc32c(bytes, growing.checksum);
    file_.write(data_start_ + growing.bytes.begin + growing.written, bytes);
    growing.written += bytes.size();
  }

  /// Writes the header and syncs. Returns the checksum that `SafetensorsReader::verify` will return.
  GRADWIRE_COLD std::uint32_t finish() {
    std::uint32_t of_all = 0;
    for (const auto& [name, growing] : arrays_) {
      if (growing.written != growing.bytes.size())
        throw Error(text(in_quotes(name), " changed its length while it was saved."));
      of_all = crc32c(bytes_in(checksum_text(growing.checksum)), of_all);
    }
    file_.write(0, bytes_in(header()));
    file_.sync();
    return of_all;
  }

 private:
  struct Growing {
    Range bytes;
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

  /// Throws for a header beyond the reader's limits, which would otherwise show only when the file is needed.
  void require_readable(std::string_view words) const try {
    HeaderParser::parse(file_.path(), words.size(), [&](std::uint64_t offset, std::span<std::byte> bytes) {
      copy_into(bytes_in(words).subspan(offset, bytes.size()), bytes);
    });
  } catch (const DamagedFile&) {
    throw InvalidArgument(text("safetensors cannot hold ", arrays_.size(),
                               " arrays with such names and shapes. A ",
                               "reader would say: ", cause_of(std::current_exception())));
  }

  /// Returns the header with its length in front, padded to a multiple of 8 bytes.
  [[nodiscard]] std::string header() {
    for (const auto& [name, growing] : arrays_)
      header_.metadata[checksum_key(name)] = checksum_text(growing.checksum);
    const std::string checksum = header_checksum(header_);
    header_.metadata[header_key] = checksum;
    nlohmann::json json;
    for (const auto& [key, value] : header_.metadata) json[metadata_key][key] = value;
    for (const auto& [name, array] : header_.arrays) {
      json[name] = {{"dtype", array.type_name},
                    {"shape", array.shape.extents()},
                    {"data_offsets", std::array{array.bytes.begin, array.bytes.end}}};
    }
    std::string words = json.dump();
    words.resize(round_up(words.size(), 8), ' ');
    const std::uint64_t length = words.size();
    return words.insert(0, reinterpret_cast<const char*>(&length), sizeof length);
  }

  File file_;
  SafetensorsHeader header_;
  std::map<std::string, Growing, std::less<>> arrays_;
  std::size_t data_start_ = 0;
};

}  // namespace gradwire::detail
