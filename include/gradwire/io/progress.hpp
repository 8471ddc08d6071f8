#pragma once

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdint>
#include <iomanip>
#include <iostream>
#include <locale>
#include <sstream>
#include <string>

#include "gradwire/train/callback.hpp"

namespace gradwire {
namespace detail {

inline std::string fixed(double number, int digits) {
  std::ostringstream out;
  out.imbue(std::locale::classic());
  out << std::fixed << std::setprecision(digits) << number;
  return out.str();
}

/// Formats a duration as 2:05 or 1:02:05.
inline std::string clock_time(double seconds) {
  const std::int64_t whole = std::llround(std::min(seconds, 1e15));
  const auto part = [](std::int64_t number) { return ":" + zero_padded(number, 2); };
  return (whole < 3600 ? text(whole / 60) : text(whole / 3600, part(whole / 60 % 60))) + part(whole % 60);
}

}  // namespace detail

/// Prints a line for each epoch. In between, a terminal shows a bar with the time that is left, and anything
/// else gets a plain line every 10 seconds. As a callback it prints on rank 0.
class Progress : public Callback {
 public:
  /// Prints to standard output.
  Progress() : Progress(std::cout, ::isatty(STDOUT_FILENO) != 0) {}
  Progress(std::ostream& out, bool terminal) : out_(&out), terminal_(terminal) {}

  void show(const StepReport& report) {
    const Clock::time_point now = Clock::now();
    if (report.samples > 0) loss_ = report.loss;
    if (first_step_ == 0) {
      first_step_ = report.step;
      started_ = now;
      shown_ = now;
    }
    if (now - shown_ < std::chrono::milliseconds(terminal_ ? 100 : 10'000)) return;
    shown_ = now;
    std::string line = detail::text(epoch_of(report.epoch), "  step ", report.step,
                                    report.steps < 0 ? "" : detail::text("/", report.steps));
    if (report.steps >= report.step && report.step > first_step_) {
      const auto done = static_cast<std::size_t>(bar_width * report.step / report.steps);
      const double each = Seconds(now - started_).count() / static_cast<double>(report.step - first_step_);
      if (terminal_)
        line += detail::text("  [", std::string(done, '#'), std::string(bar_width - done, '.'), "]");
      line += "  ETA " + detail::clock_time(each * static_cast<double>(report.steps - report.step));
    }
    print(detail::text(line, "  loss ", detail::fixed(loss_, 4)), !terminal_);
  }

  void show(const EpochReport& report) {
    const NamedValues values = report.values();
    std::string line = epoch_of(report.epoch);
    const auto add = [&](const char* name, const char* before, double factor, int digits, const char* after) {
      if (values.contains(name))
        line += detail::text("  ", before, detail::fixed(factor * values.at(name), digits), after);
    };
    add("train/loss", "train loss ", 1, 4, "");
    add("validation/loss", "validation loss ", 1, 4, "");
    add("validation/accuracy", "accuracy ", 100, 2, "%");
    add("train/samples_per_second", "", 1, 0, " samples/s");
    add("train/seconds", "", 1, 1, " s");
    if (values.contains("train/skipped_steps") && values.at("train/skipped_steps") > 0)
      add("train/skipped_steps", "skipped steps: ", 1, 0, " (gradients not finite)");
    shown_ = Clock::now();
    print(line, true);
  }

  void on_start(Run& run) override {
    epochs_ = run.epochs();
    first_step_ = 0;
  }
  void on_step(Run& run, const StepReport& report) override {
    if (run.world().rank() == 0) show(report);
  }
  void on_epoch(Run& run, const EpochReport& report) override {
    if (run.world().rank() == 0) show(report);
  }
  void on_end(Run& run) override {
    if (run.world().rank() == 0) print("", false);
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr std::int64_t bar_width = 20;

  [[nodiscard]] std::string epoch_of(std::int64_t epoch) const {
    return detail::text("epoch ", epoch, epochs_ < 0 ? "" : detail::text("/", epochs_));
  }

  /// A line that is not `lasting` is overwritten by the next, so it must not wrap.
  void print(const std::string& line, bool lasting) const {
    *out_ << detail::text(terminal_ ? "\r\x1b[K" : "", lasting ? line + '\n' : line.substr(0, 79))
          << std::flush;
  }

  std::ostream* out_;
  bool terminal_;
  std::int64_t epochs_ = -1;
  std::int64_t first_step_ = 0;
  double loss_ = 0;  ///< The loss of this rank's latest batch.
  Clock::time_point started_, shown_;
};

}  // namespace gradwire
