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
#include "gradwire/io/safetensors_header.hpp"

namespace gradwire::detail {

/// The format version that is written. Every earlier version is read too.
inline constexpr int format_version = 3;
inline constexpr const char* version_key = "gradwire.version";
inline constexpr const char* header_key = "gradwire.header";
/// Files move in pieces that stay in the cache between the checksum and the copy.
inline constexpr std::size_t file_chunk_bytes = 512 << 10;

inline std::string checksum_key(std::string_view name) { return text("crc32c:", name); }

/// Formats a checksum at a fixed width, so that a header's length is known before its checksums are.
inline std::string checksum_text(std::uint32_t checksum) { return zero_padded(checksum, 10); }

/// Calls `use(first, count)` on consecutive chunks of an array of `count` elements.
inline void for_each_chunk(std::size_t count, std::size_t element_bytes,
                           FunctionRef<void(std::size_t, std::size_t)> use) {
  const std::size_t length = file_chunk_bytes / element_bytes;
  for (std::size_t first = 0; first < count; first += length) use(first, std::min(length, count - first));
}

/// Hands `put` the text of a header as compact JSON with sorted keys. It is not built as a tree of values,
/// which takes ten times the memory. The text that is `summed` lacks the offsets and its own checksum.
GRADWIRE_COLD inline void spell_header(const SafetensorsHeader& header, bool summed,
                                       FunctionRef<void(std::string_view)> put) {
  std::string words = "{";
  const auto add_string = [&](const std::string& string) {
    const auto is_escaped = [](unsigned char c) { return c < ' ' || c == '"' || c == '\\'; };
    if (std::ranges::any_of(string, is_escaped)) return void(words += nlohmann::json(string).dump());
    ((words += '"') += string) += '"';
  };
  const auto add_key = [&](const std::string& key) {
    const bool is_first = words.back() == '{';
    if (words.size() > (1 << 16)) put(std::exchange(words, ""));
    if (!is_first) words += ',';
    add_string(key);
    words += ':';
  };
  const auto add_list = [&](const char* before, const auto& numbers) {
    words += before;
    for (const auto number : numbers) (words += words.back() == '[' ? "" : ",") += Word(number).view();
    words += ']';
  };
  const auto add_array = [&](const auto& entry) {
    const StoredArray& array = entry.second;
    add_key(entry.first);
    if (!summed) add_list(R"({"data_offsets":[)", std::array{array.bytes.begin, array.bytes.end});
    words += summed ? R"({"dtype":)" : R"(,"dtype":)";
    add_string(array.type_name);
    add_list(R"(,"shape":[)", array.shape.extents());
    words += '}';
  };
  const auto after_metadata = header.arrays.lower_bound(metadata_key);
  std::for_each(header.arrays.begin(), after_metadata, add_array);
  add_key(metadata_key);
  words += '{';
  for (const auto& [key, value] : header.metadata) {
    if (summed && key == header_key) continue;
    add_key(key);
    add_string(value);
  }
  words += '}';
  std::for_each(after_metadata, header.arrays.end(), add_array);
  put(words += '}');
}

/// Every format version computes it alike, so that a newer file can be told from a damaged one.
GRADWIRE_COLD inline std::string header_checksum(const SafetensorsHeader& header) {
  std::uint32_t checksum = 0;
  spell_header(header, true, [&](std::string_view words) { checksum = crc32c(bytes_in(words), checksum); });
  return checksum_text(checksum);
}

/// The checksum of a file's checksums, in the order of their names.
GRADWIRE_COLD inline std::string checksum_of_arrays(const SafetensorsHeader& header) {
  std::uint32_t of_all = 0;
  for (const auto& entry : header.arrays)
    of_all = crc32c(bytes_in(header.find_metadata(checksum_key(entry.first)).value_or("")), of_all);
  return checksum_text(of_all);
}

/// Checks all of a file's header before anything is read.
class SafetensorsReader {
 public:
  GRADWIRE_COLD explicit SafetensorsReader(const Path& path) : path_(path) {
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

  [[nodiscard]] const Path& path() const { return path_; }
  /// The format version, or 0 for a file that is not gradwire's.
  [[nodiscard]] int version() const { return version_; }
  [[nodiscard]] const SafetensorsHeader& header() const { return header_; }
  [[nodiscard]] const StoredArray* find(std::string_view name) const { return header_.find(name); }
  [[nodiscard]] std::optional<std::string_view> metadata(std::string_view key) const {
    return header_.find_metadata(key);
  }

  /// Gives the descriptor back, of which a process has few. The next read opens the file again.
  void close() const { file_.reset(); }

  /// Reads a part of an array into `to`, which must have the array's type.
  void read(const StoredArray& array, std::size_t first, View to) const {
    file().read(data_start_ + array.bytes.begin + first * size_of(to.type()), to.bytes());
  }

  /// Compares an array of a file that gradwire wrote with its checksum. `room` holds a chunk.
  void verify(const StoredArray& array, std::span<std::byte> room) const {
    if (version_ == 0) return;
    std::uint32_t checksum = 0;
    for_each_chunk(array.bytes.size(), 1, [&, this](std::size_t first, std::size_t count) {
      read(array, first, room.first(count));
      checksum = crc32c(room.first(count), checksum);
    });
    if (metadata(checksum_key(array.name)) != checksum_text(checksum))
      refuse(array.name, "does not match its checksum");
  }

  [[noreturn]] void refuse(std::string_view fault) const { refuse_file(path(), fault); }

 private:
  [[noreturn]] void refuse(std::string_view name, std::string_view fault) const {
    refuse_tensor(path(), name, fault);
  }

  const File& file() const { return file_ ? *file_ : file_.emplace(File::to_read(path_)); }

  void read_header() {
    const std::uint64_t size = file().size();
    std::uint64_t length = 0;
    if (size < sizeof length) refuse(text("it has only ", size, " bytes"));
    file().read(0, std::as_writable_bytes(std::span(&length, 1)));
    if (length > size - sizeof length)
      refuse(text("it has ", size, " bytes and claims a header of ", length));
    data_start_ = sizeof length + length;
    header_ = HeaderParser::parse(path(), length, [&](std::uint64_t offset, std::span<std::byte> bytes) {
      file().read(sizeof length + offset, bytes);
    });
  }

  /// This also finds a duplicate name, since the parser has dropped the first of the two arrays.
  void require_no_gaps() const {
    std::vector<std::pair<std::pair<std::size_t, std::size_t>, const StoredArray*>> by_place;
    by_place.reserve(header_.arrays.size());
    for (const auto& [name, array] : header_.arrays)
      by_place.emplace_back(std::pair(array.bytes.begin, array.bytes.end), &array);
    std::ranges::stable_sort(by_place, [](const auto& a, const auto& b) { return a.first < b.first; });
    const std::uint64_t size = file().size() - data_start_;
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

  Path path_;
  mutable std::optional<File> file_;
  std::uint64_t data_start_ = 0;
  SafetensorsHeader header_;
  int version_ = 0;
};

}  // namespace gradwire::detail
