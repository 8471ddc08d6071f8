#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <numeric>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "gradwire/io/safetensors.hpp"

namespace gradwire::detail {

/// Writes a safetensors file, whose arrays come as one stream of bytes in the order in which they are listed.
class SafetensorsWriter {
 public:
  /// Puts bytes at an offset of the file.
  using Write = std::function<void(std::uint64_t, std::span<const std::byte>)>;

  GRADWIRE_COLD SafetensorsWriter(Write write, std::vector<StoredArray> arrays, Metadata metadata)
      : write_(std::move(write)), header_{{}, std::move(metadata)}, entries_(arrays.size()) {
    header_.metadata[version_key] = text(format_version);
    header_.metadata[header_key] = checksum_text(0);
    // Without this, some readers refuse to take the names for PyTorch's.
    header_.metadata["format"] = "pt";
    lay_out(arrays);
    fill_header(std::move(arrays));
    std::size_t length = 0;
    spell_header(header_, false, [&](std::string_view words) { length += words.size(); });
    require_readable(length);
    data_start_ = sizeof(std::uint64_t) + round_up(length, 8);
    skip_complete();
  }

  [[nodiscard]] std::uint64_t size() const { return data_start_ + data_bytes_; }

  void append(std::span<const std::byte> bytes) {
    while (!bytes.empty()) {
      if (current_ == entries_.size()) refuse_length();
      const StoredArray& array = *entries_[current_].array;
      const auto part =
          bytes.first(std::min({bytes.size(), array.bytes.size() - written_, file_chunk_bytes}));
      checksum_ = crc32c(part, checksum_);
      Region& region = region_of(array);
      if (region.pending.size() + part.size() > file_chunk_bytes / 2) flush(region);
      if (part.size() > file_chunk_bytes / 2) {
        write_(data_start_ + std::exchange(region.next, region.next + part.size()), part);
      } else {
        region.pending.insert(region.pending.end(), part.begin(), part.end());
      }
      written_ += part.size();
      bytes = bytes.subspan(part.size());
      skip_complete();
    }
  }

  /// Replaces a value of the metadata with one of the same length.
  void fill_in(const std::string& key, std::string value) { header_.metadata.at(key) = std::move(value); }

  /// Writes what is left, and the header, which it returns.
  GRADWIRE_COLD const SafetensorsHeader& finish() {
    if (current_ != entries_.size()) refuse_length();
    for (Region& region : regions_) flush(region);
    header_.metadata[header_key] = header_checksum(header_);
    std::uint64_t at = 0;
    const auto put = [&, this](std::span<const std::byte> bytes) {
      write_(std::exchange(at, at + bytes.size()), bytes);
    };
    const std::uint64_t length = data_start_ - sizeof length;
    put(std::as_bytes(std::span(&length, 1)));
    spell_header(header_, false, [&](std::string_view words) { put(bytes_in(words)); });
    put(bytes_in(std::string(data_start_ - at, ' ')));
    return header_;
  }

  [[noreturn]] static void refuse_length() {
    throw Error("some state changed its length while it was saved.");
  }

 private:
  /// Both point into the header.
  struct Entry {
    const StoredArray* array = nullptr;
    std::string* checksum = nullptr;
  };

  /// Holds the arrays whose elements have one width. Short ones are gathered, and written together.
  struct Region {
    std::size_t next = 0;
    std::vector<std::byte> pending;
  };

  Region& region_of(const StoredArray& array) {
    return regions_.at(static_cast<std::size_t>(std::countr_zero(8 / size_of(array.type.value()))));
  }

  /// The widest come first, so that each array is aligned.
  void lay_out(std::span<StoredArray> arrays) {
    for (Region& region : regions_) {
      region.next = data_bytes_;
      for (StoredArray& array : arrays) {
        if (&region_of(array) != &region) continue;
        const DType type = array.type.value();
        if (array.type_name.empty()) array.type_name = stored_type_names.at(static_cast<std::size_t>(type));
        array.bytes = {data_bytes_, data_bytes_ + array.size() * size_of(type)};
        data_bytes_ = array.bytes.end;
      }
    }
  }

  void fill_header(std::vector<StoredArray> arrays) {
    std::vector<std::size_t> by_name(arrays.size());
    std::iota(by_name.begin(), by_name.end(), 0);
    std::ranges::stable_sort(by_name, {}, [&](std::size_t i) -> std::string_view { return arrays[i].name; });
    const auto after_checksums = header_.metadata.lower_bound(checksum_key(""));
    for (const std::size_t i : by_name) {
      const std::string name = arrays[i].name;
      require_storable(name);
      if (!header_.arrays.empty() && header_.arrays.rbegin()->first == name)
        throw InvalidArgument(text(in_quotes(name), " comes twice. Each name must be unique."));
      entries_[i] = {
          &header_.arrays.emplace_hint(header_.arrays.end(), name, std::move(arrays[i]))->second,
          &header_.metadata.emplace_hint(after_checksums, checksum_key(name), checksum_text(0))->second};
    }
  }

  void skip_complete() {
    for (; current_ < entries_.size() && written_ == entries_[current_].array->bytes.size(); ++current_) {
      *entries_[current_].checksum = checksum_text(std::exchange(checksum_, 0));
      written_ = 0;
    }
  }

  void flush(Region& region) {
    write_(data_start_ + region.next, region.pending);
    region.next += region.pending.size();
    region.pending.clear();
  }

  static void require_storable(const std::string& name) {
    const auto is_utf8 = [&] {
      const nlohmann::json json = name;
      return json.dump(-1, ' ', false, nlohmann::json::error_handler_t::ignore) ==
             json.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
    };
    const bool is_ascii = std::ranges::all_of(name, [](unsigned char c) { return c < 0x80; });
    if (name != metadata_key && (is_ascii || is_utf8())) return;
    throw InvalidArgument(text("safetensors cannot hold the name ", in_quotes(name),
                               ". It must be UTF-8, and not ", metadata_key, "."));
  }

  /// Throws for a header beyond the reader's limits, which would otherwise show only when the file is needed.
  void require_readable(std::size_t length) const {
    const auto at_most = [](std::size_t count, std::size_t most, const char* what) {
      if (count > most)
        throw InvalidArgument(
            text("the header of a safetensors file cannot hold more than ", most, " ", what, "."));
    };
    std::size_t values = 2 + header_.metadata.size();
    for (const auto& [name, array] : header_.arrays) {
      at_most(array.shape.extents().size(), HeaderLimits::extents, "numbers in one shape");
      values += 6 + array.shape.extents().size();
    }
    for (const auto& entry : header_.metadata)
      at_most(entry.first.size(), HeaderLimits::name_bytes, "bytes in one name");
    at_most(round_up(length, 8), HeaderLimits::bytes, "bytes");
    at_most(header_.arrays.size(), HeaderLimits::tensors, "tensors");
    at_most(header_.metadata.size(), HeaderLimits::metadata_entries, "entries of metadata");
    at_most(values, HeaderLimits::values, "values");
  }

  Write write_;
  SafetensorsHeader header_;
  std::vector<Entry> entries_;  ///< In the order of the stream.
  std::array<Region, 4> regions_;
  std::size_t data_start_ = 0, data_bytes_ = 0;
  std::size_t current_ = 0;
  std::size_t written_ = 0;  ///< Of the current array, as is the next.
  std::uint32_t checksum_ = 0;
};

}  // namespace gradwire::detail
