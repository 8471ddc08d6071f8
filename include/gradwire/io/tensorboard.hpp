#pragma once

#include <bit>
#include <chrono>
#include <cstdint>
#include <memory>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <utility>

#include "gradwire/io/crc32c.hpp"
#include "gradwire/io/folder.hpp"
#include "gradwire/io/log.hpp"

namespace gradwire {
namespace detail {

template <Plain T>
std::string raw_bytes(const T& value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

/// The few kinds of field of Protocol Buffers that an event has.
namespace proto {

inline std::string varint(std::uint64_t value) {
  std::string bytes;
  for (; value >= 0x80; value >>= 7U) bytes += static_cast<char>(value | 0x80U);
  return bytes += static_cast<char>(value);
}

inline std::string integer(unsigned field, std::int64_t value) {
  return varint(field << 3U) + varint(static_cast<std::uint64_t>(value));
}
inline std::string number(unsigned field, double value) {
  return varint(field << 3U | 1U) + raw_bytes(value);
}
inline std::string number(unsigned field, float value) { return varint(field << 3U | 5U) + raw_bytes(value); }
inline std::string nested(unsigned field, std::string_view bytes) {
  return text(varint(field << 3U | 2U), varint(bytes.size()), bytes);
}

}  // namespace proto
}  // namespace detail

/// Scalars for TensorBoard. Each start adds a file to the folder, and tells the reader which steps it
/// replaces.
class TensorBoardLog final : public Log {
 public:
  explicit TensorBoardLog(const std::filesystem::path& folder, Count every_steps = 50)
      : Log(folder, every_steps, folder / detail::lock_suffix) {}

 private:
  // The numbers of the fields of Event, Summary, Summary.Value and SessionLog.
  static constexpr unsigned wall_time = 1, step = 2, file_version = 3, summary = 5, session_log = 7;
  static constexpr unsigned value = 1, tag = 1, simple_value = 2, status = 1;
  static constexpr int started = 1;

  static std::chrono::nanoseconds now() { return std::chrono::system_clock::now().time_since_epoch(); }

  static std::string partial_suffix(const Mark& mark) { return detail::text(".partial-epoch-", mark.step); }

  void open(Mark& mark) override { start_file(mark, ""); }

  /// A reader can only be told to drop a whole step, so a partial epoch gets a file that can be removed.
  void append_partial(const LogRecord& record, Mark& mark) override {
    start_file(mark, partial_suffix(mark));
    append(record, mark);
  }

  void drop_partial(Mark& mark) override {
    for (const detail::Path& entry : detail::entries_of(path())) {
      if (entry.extension() == partial_suffix(mark)) std::filesystem::remove(entry);
    }
  }

  /// Readers take files in the order of their names.
  void start_file(const Mark& mark, std::string_view suffix) {
    namespace proto = detail::proto;
    std::string time = detail::text(now().count());
    file_ = std::make_unique<detail::File>(detail::File::to_write(
        path() / detail::text("events.out.tfevents.", time.insert(time.size() - 9, "."), suffix)));
    end_ = 0;
    put(proto::nested(file_version, "brain.Event:2"));
    put(proto::integer(step, mark.step + 1) + proto::nested(session_log, proto::integer(status, started)));
  }

  void append(const LogRecord& record, Mark& /*mark*/) override {
    namespace proto = detail::proto;
    std::string values;
    for (const auto& [name, number] : record.values)
      values += proto::nested(
          value, proto::nested(tag, as_utf8(name)) + proto::number(simple_value, static_cast<float>(number)));
    put(proto::integer(step, record.step) + proto::nested(summary, values));
  }

  /// Replaces invalid UTF-8, since a reader drops a whole event for one invalid name.
  static std::string as_utf8(const std::string& name) {
    using nlohmann::json;
    return json::parse(json(name).dump(-1, ' ', false, json::error_handler_t::replace)).get<std::string>();
  }

  void put(const std::string& fields) {
    const auto checked = [](const std::string& bytes) {
      return bytes + detail::raw_bytes(std::rotr(detail::crc32c(detail::bytes_in(bytes)), 15) + 0xa282'ead8U);
    };
    const std::string event = detail::proto::number(wall_time, Seconds(now()).count()) + fields;
    const std::string record = checked(detail::raw_bytes(std::uint64_t{event.size()})) + checked(event);
    file_->write(end_, detail::bytes_in(record));
    end_ += record.size();
  }

  std::unique_ptr<detail::File> file_;
  std::uint64_t end_ = 0;
};

}  // namespace gradwire
