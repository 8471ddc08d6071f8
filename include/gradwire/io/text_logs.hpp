#pragma once

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdint>
#include <ctime>
#include <memory>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <utility>

#include "gradwire/io/file.hpp"
#include "gradwire/io/log.hpp"

namespace gradwire {
namespace detail {

/// JSON has no NaN and no infinity, so those become null.
inline nlohmann::json json_of(const NamedValues& values) {
  nlohmann::json json = nlohmann::json::object();
  for (const auto& [name, value] : values)
    json[name] = is_finite(value) ? nlohmann::json(value) : nlohmann::json();
  return json;
}

inline std::string line_of(const nlohmann::json& json) {
  return json.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace) + '\n';
}

/// Quotes a name on one line, with an apostrophe in front of what a spreadsheet would take for a formula.
inline std::string csv_text(std::string_view name) {
  std::string cell;
  for (const char c : name) cell.append(c == '"' ? 2 : 1, static_cast<unsigned char>(c) < ' ' ? ' ' : c);
  const bool formula = trimmed(cell).find_first_of("=+-@") == 0;
  return text(formula ? "\"'" : "\"", cell, "\"");
}

/// A log of lines. Each record reaches the system in one write, so a program that dies leaves whole lines.
/// It appends, so a writer that was paused and replaced overwrites nothing when it wakes.
class LineLog : public Log {
 protected:
  LineLog(const Path& path, Count every_steps) : Log(path, every_steps, Path(path) += lock_suffix) {}

 private:
  [[nodiscard]] virtual std::string heading() const { return ""; }
  [[nodiscard]] virtual std::string lines_of(const LogRecord& record) const = 0;

  void open(Mark& mark) final {
    std::error_code missing;
    const bool is_own = file_ && mark.step > 0;
    if (mark.lines == 0 && !is_own && file_size(path(), missing) > heading().size() && !missing)
      rename_path(path(), unused_path(path().string() + ".before-"));
    file_ = std::make_unique<File>(File::to_append(path()));
    const std::int64_t wanted = std::exchange(mark.lines, 0);
    const std::uint64_t size = file_->size();
    std::string chunk;
    std::uint64_t end = 0;
    for (std::uint64_t at = 0; at < size && mark.lines < wanted; at += chunk.size()) {
      chunk.resize(std::min<std::uint64_t>(size - at, 1 << 16));
      file_->read(at, std::as_writable_bytes(std::span(chunk)));
      for (std::size_t i = chunk.find('\n'); i != std::string::npos && mark.lines < wanted;
           i = chunk.find('\n', i + 1)) {
        end = at + i + 1;
        ++mark.lines;
      }
    }
    if (end < size) {
      const bool lacks_only_its_end = mark.lines + 1 == wanted;  // An editor may have taken that away.
      lacks_only_its_end ? put("\n", mark) : file_->cut_to(end);
    }
    if (mark.lines == 0) put(heading(), mark);
    size_ = file_->size();
  }

  void append(const LogRecord& record, Mark& mark) final {
    if (file_->size() > size_) {  // Another writer's lines count too, or a resume would drop as many others.
      mark.lines = Mark::all_lines;
      open(mark);
    }
    put(lines_of(record), mark);
  }

  void put(std::string_view lines, Mark& mark) {
    const std::uint64_t end = file_->size();
    try {
      file_->write(end, bytes_in(lines));
    } catch (const Error&) {
      if (file_->size() > end) file_->cut_to(end);  // A full disk has taken a part of a line.
      throw;
    }
    size_ = end + lines.size();
    mark.lines += std::ranges::count(lines, '\n');
  }

  std::unique_ptr<File> file_;
  std::uint64_t size_ = 0;  ///< As this writer has left it.
};

}  // namespace detail

/// Logs a row of `epoch,step,name,value` for each value, so that metrics may come and go.
class CsvLog final : public detail::LineLog {
 public:
  explicit CsvLog(const std::filesystem::path& path, Count every_steps = 50) : LineLog(path, every_steps) {}

 private:
  [[nodiscard]] std::string heading() const override { return "epoch,step,name,value\n"; }

  [[nodiscard]] std::string lines_of(const LogRecord& record) const override {
    std::string lines;
    for (const auto& [name, value] : record.values) {
      lines += detail::text(std::int64_t{record.epoch}, ",", std::int64_t{record.step}, ",",
                            detail::csv_text(name), ",", detail::is_nan(value) ? "nan" : detail::text(value),
                            "\n");
    }
    return lines;
  }
};

/// Logs one JSON object on each line, with "epoch", "step" and "values".
class JsonLinesLog final : public detail::LineLog {
 public:
  explicit JsonLinesLog(const std::filesystem::path& path, Count every_steps = 50)
      : LineLog(path, every_steps) {}

 private:
  [[nodiscard]] std::string lines_of(const LogRecord& record) const override {
    return detail::line_of({{"epoch", std::int64_t{record.epoch}},
                            {"step", std::int64_t{record.step}},
                            {"values", detail::json_of(record.values)}});
  }
};

/// Logs lines in the format of NVIDIA's dllogger, whose step is [epoch, step].
class DlLog final : public detail::LineLog {
 public:
  explicit DlLog(const std::filesystem::path& path, Count every_steps = 50) : LineLog(path, every_steps) {}

 private:
  using Clock = std::chrono::system_clock;

  [[nodiscard]] std::string lines_of(const LogRecord& record) const override {
    const Clock::time_point now = Clock::now();
    const std::int64_t micros =
        std::chrono::duration_cast<std::chrono::microseconds>(now.time_since_epoch()).count();
    const std::time_t seconds = micros / 1'000'000;
    const std::string fraction = "." + detail::zero_padded(micros % 1'000'000, 6);
    std::tm utc{};
    std::array<char, 32> date{};
    date.at(std::strftime(date.data(), date.size(), "%Y-%m-%d %H:%M:%S", gmtime_r(&seconds, &utc))) = 0;
    return "DLLL " + detail::line_of({{"timestamp", detail::text(seconds, fraction)},
                                      {"datetime", detail::text(date.data(), fraction, "+00:00")},
                                      {"elapsedtime", detail::text(Seconds(now - made_).count())},
                                      {"type", "LOG"},
                                      {"step", std::array<std::int64_t, 2>{record.epoch, record.step}},
                                      {"data", detail::json_of(record.values)}});
  }

  Clock::time_point made_ = Clock::now();
};

}  // namespace gradwire
