#pragma once

// The JSON header of a safetensors file. It is parsed as it is read, and within fixed limits, so that a
// damaged file costs no more time or memory than the largest sound one.

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <istream>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <span>
#include <streambuf>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "gradwire/core/copy.hpp"
#include "gradwire/core/dtype.hpp"
#include "gradwire/core/range.hpp"
#include "gradwire/core/shape.hpp"
#include "gradwire/io/file.hpp"

namespace gradwire::detail {

inline constexpr const char* metadata_key = "__metadata__";

/// The most that a header may hold.
struct HeaderLimits {
  static constexpr std::size_t bytes = 100'000'000;
  static constexpr std::size_t tensors = 500'000;
  static constexpr std::size_t metadata_entries = 600'000;
  static constexpr std::size_t extents = 64;        ///< The limit for one tensor.
  static constexpr std::size_t values = 4'000'000;  ///< Numbers, strings, arrays and objects.
  static constexpr std::size_t name_bytes = 1 << 16;
  /// The limit for one string, or for the spaces before a value.
  static constexpr std::size_t value_bytes = 16 << 20;
  static constexpr std::size_t control_characters = 1'000'000;  ///< Line ends and tabs.
};

inline constexpr std::array<std::string_view, 12> stored_type_names{
    "U8", "U16", "U32", "U64", "I8", "I16", "I32", "I64", "F16", "BF16", "F32", "F64"};

using Metadata = std::map<std::string, std::string, std::less<>>;

struct StoredArray {
  std::string name;
  std::optional<DType> type;  ///< Is unset for a type that gradwire lacks, such as 8-bit floats.
  Shape shape;
  Range bytes{};            ///< The array's place, counted from the end of the header.
  std::string type_name{};  ///< The type as the file spells it.

  [[nodiscard]] std::size_t size() const { return element_count(shape).value_or(0); }
};

struct SafetensorsHeader {
  std::map<std::string, StoredArray, std::less<>> arrays;
  Metadata metadata;

  [[nodiscard]] const StoredArray* find(std::string_view name) const {
    const auto found = arrays.find(name);
    return found == arrays.end() ? nullptr : &found->second;
  }

  [[nodiscard]] std::optional<std::string_view> find_metadata(std::string_view key) const {
    const auto found = metadata.find(key);
    return found == metadata.end() ? std::nullopt : std::optional<std::string_view>(found->second);
  }
};

[[noreturn]] inline void refuse_file(const Path& path, std::string_view fault) {
  throw DamagedFile(text(quoted_path(path), " is damaged, or is no safetensors file: ", fault, "."));
}

[[noreturn]] inline void refuse_tensor(const Path& path, std::string_view name, std::string_view fault) {
  throw DamagedFile(text(quoted_path(path), " is damaged: tensor ", in_quotes(name), " ", fault, "."));
}

/// Hands a header's text to nlohmann's parser in chunks, as a stream buffer, and takes its SAX events.
class HeaderParser final : std::streambuf, public nlohmann::json::json_sax_t {
 public:
  /// `read(offset, bytes)` supplies a part of the header, which has `length` bytes.
  using Source = FunctionRef<void(std::uint64_t, std::span<std::byte>)>;

  GRADWIRE_COLD static SafetensorsHeader parse(const Path& path, std::uint64_t length, Source read) {
    HeaderParser parser(path, length, read);
    parser.require_at_most(length, HeaderLimits::bytes, "bytes");
    std::istream stream(&parser);
    if (!nlohmann::json::sax_parse(stream, &parser)) refuse_file(path, "its header is not a JSON object");
    return std::move(parser.header_);
  }

  GRADWIRE_COLD static SafetensorsHeader parse(const Path& path, std::string_view words) {
    return parse(path, words.size(), [&](std::uint64_t offset, std::span<std::byte> bytes) {
      copy_into(bytes_in(words).subspan(offset, bytes.size()), bytes);
    });
  }

  bool null() override { return take(Kind::null); }
  bool boolean(bool /*value*/) override { return take(Kind::other); }
  bool number_integer(number_integer_t /*value*/) override { return take(Kind::other); }
  bool number_float(number_float_t /*value*/, const string_t& /*text*/) override { return take(Kind::other); }
  bool binary(binary_t& /*value*/) override { return take(Kind::other); }
  bool number_unsigned(number_unsigned_t value) override { return take(Kind::natural, {}, value); }
  bool string(string_t& value) override { return take(Kind::string, value); }
  bool start_object(std::size_t /*size*/) override { return enter(Kind::object); }
  bool start_array(std::size_t /*size*/) override { return enter(Kind::array); }
  bool end_object() override { return leave(); }
  bool end_array() override { return leave(); }

  bool key(string_t& name) override {
    require_at_most(name.size(), HeaderLimits::name_bytes, "bytes in one name");
    if (depth_ == 1) entry_ = {name, name == metadata_key};
    if (depth_ == 2) field_ = name;
    return true;
  }

  bool parse_error(std::size_t /*position*/, const std::string& /*token*/,
                   const nlohmann::json::exception& /*error*/) override {
    return false;
  }

 private:
  enum class Kind : std::uint8_t { object, array, string, natural, null, other };
  using Numbers = std::optional<std::vector<std::uint64_t>>;

  /// The member of the header that is being read: a tensor, or the metadata.
  struct Entry {
    std::string name;
    bool is_metadata = false;
    std::optional<std::string> dtype{};
    Numbers shape{}, offsets{};
  };

  HeaderParser(Path path, std::uint64_t length, Source read)
      : path_(std::move(path)), length_(length), read_(read) {}

  int_type underflow() override {
    require_at_most(offset_ - offset_of_value_, HeaderLimits::value_bytes, "bytes in or before one value");
    chunk_.resize(std::min<std::uint64_t>(length_ - offset_, 1 << 16));
    if (chunk_.empty()) return traits_type::eof();
    read_(offset_, std::as_writable_bytes(std::span(chunk_)));
    offset_ += chunk_.size();
    // After a syntax error, nlohmann spells out each control character before it, which is slow.
    for (const char c : chunk_) control_characters_ += static_cast<unsigned char>(c) < ' ' ? 1 : 0;
    require_at_most(control_characters_, HeaderLimits::control_characters, "control characters");
    setg(chunk_.data(), chunk_.data(), chunk_.data() + chunk_.size());
    return traits_type::to_int_type(chunk_.front());
  }

  void require_at_most(std::uint64_t count, std::size_t most, const char* what) const {
    if (count > most) refuse_file(path_, text("its header has more than ", most, " ", what));
  }

  [[noreturn]] void refuse(std::string_view fault) const { refuse_tensor(path_, entry_.name, fault); }

  bool enter(Kind kind) {
    if (depth_ == 3) refuse("has a field that is nested too deeply");
    const bool fits = take(kind);
    ++depth_;
    return fits;
  }

  bool leave() {
    if (--depth_ == 1 && !entry_.is_metadata) add_tensor();
    return true;
  }

  /// Takes a value, or the start of one. Returning false ends the parsing.
  bool take(Kind kind, std::string_view words = {}, std::uint64_t number = 0) {
    require_at_most(++values_, HeaderLimits::values, "values");
    offset_of_value_ = offset_;
    if (depth_ == 0) return kind == Kind::object;
    entry_.is_metadata ? take_metadata(kind, words) : take_of_tensor(kind, words, number);
    return true;
  }

  void take_metadata(Kind kind, std::string_view words) {
    if (depth_ == 1 && (kind == Kind::object || kind == Kind::null)) return;
    if (depth_ == 1 || kind != Kind::string) refuse_file(path_, "its metadata is not a map of strings");
    require_at_most(++metadata_entries_, HeaderLimits::metadata_entries, "entries of metadata");
    header_.metadata.insert_or_assign(header_.metadata.end(), field_, std::string(words));
  }

  /// Fields that the format does not know are passed over.
  void take_of_tensor(Kind kind, std::string_view words, std::uint64_t number) {
    if (depth_ == 1 && kind != Kind::object) refuse("has no shape");
    if (depth_ == 1) return require_at_most(++tensors_, HeaderLimits::tensors, "tensors");
    if (depth_ == 2 && field_ == "dtype" && kind == Kind::string) entry_.dtype = words;
    const bool is_shape = field_ == "shape";
    if (!is_shape && field_ != "data_offsets") return;
    Numbers& numbers = is_shape ? entry_.shape : entry_.offsets;
    if (depth_ == 2 && kind != Kind::array) refuse(text("has no ", field_));
    if (depth_ == 2) return numbers.emplace().reserve(4);
    if (kind != Kind::natural) refuse(text("has a bad number in its ", field_));
    numbers->push_back(number);
    require_at_most(numbers->size(), HeaderLimits::extents, "numbers in one shape or data_offsets");
  }

  void add_tensor() {
    if (!entry_.shape) refuse("has no shape");
    if (!entry_.offsets) refuse("has no data_offsets");
    const std::vector<std::uint64_t>& offsets = *entry_.offsets;
    if (offsets.size() != 2 || offsets[0] > offsets[1]) refuse("has bad data_offsets");
    if (!entry_.dtype) refuse("has no dtype");
    StoredArray array{
        entry_.name, type_named(*entry_.dtype), *entry_.shape, {offsets[0], offsets[1]}, *entry_.dtype};
    const std::size_t width = size_of(array.type.value_or(DType::u8)), bytes = array.bytes.size();
    if (!element_count(array.shape) || (array.type && (bytes % width != 0 || bytes / width != array.size())))
      refuse(text("has ", bytes, " bytes, which do not fit its shape ", describe(array.shape)));
    header_.arrays.insert_or_assign(header_.arrays.end(), std::move(entry_.name), std::move(array));
  }

  static std::optional<DType> type_named(std::string_view name) {
    const auto* const found = std::ranges::find(stored_type_names, name == "BOOL" ? "U8" : name);
    if (found == stored_type_names.end()) return std::nullopt;
    return static_cast<DType>(found - stored_type_names.begin());
  }

  Path path_;
  std::uint64_t length_;
  Source read_;
  std::string chunk_;
  std::uint64_t offset_ = 0;           ///< The end of the chunk.
  std::uint64_t offset_of_value_ = 0;  ///< The end of the chunk that held the latest value.
  std::size_t control_characters_ = 0, values_ = 0, tensors_ = 0, metadata_entries_ = 0;

  int depth_ = 0;  ///< Is 1 in the header, 2 in a tensor or the metadata, and 3 in a field of a tensor.
  Entry entry_;
  std::string field_;
  SafetensorsHeader header_;
};

}  // namespace gradwire::detail
