#pragma once

#include <chrono>
#include <cmath>
#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <utility>

#include "gradwire/io/text_logs.hpp"

namespace gradwire {

/// Records what every rank did when, as a Chrome trace that Perfetto opens. As a callback it records the
/// first `steps` steps of a `fit`. Without a `Trainer`, all ranks call `start`, then `add` as they like, and
/// then `write`.
class Timeline : public Callback {
 public:
  using Clock = std::chrono::steady_clock;

  explicit Timeline(std::filesystem::path path, Count steps = 1000) : path_(std::move(path)), steps_(steps) {}

  /// Hosts' clocks differ, so time counts from a barrier.
  void start(AnyBackend& world) {
    world.channel().require_fixed_ranks("a Timeline");
    world.barrier();
    origin_ = Clock::now();
    rank_ = world.rank();
    events_ = detail::line_of({{"ph", "M"},
                               {"name", "process_name"},
                               {"pid", rank_},
                               {"args", {{"name", detail::text("rank ", rank_)}}}});
    recorded_ = 0;
  }

  /// Spans on one rank must nest, or follow each other.
  void add(std::string_view name, Clock::time_point begin, Clock::time_point end,
           const NamedValues& values = {}) {
    require_started();
    // Both ends are rounded alike, so that spans which touch do not come to overlap.
    const auto micros = [&](Clock::time_point time) {
      return std::chrono::floor<std::chrono::microseconds>(time - origin_).count();
    };
    events_ += "," + detail::line_of({{"ph", "X"},
                                      {"name", name},
                                      {"pid", rank_},
                                      {"tid", rank_},
                                      {"ts", micros(begin)},
                                      {"dur", micros(end) - micros(begin)},
                                      {"args", detail::json_of(values)}});
  }

  void write(AnyBackend& world) const {
    require_started();
    std::vector<detail::Packet> packets = detail::gather_packets(world, "timeline", detail::Packet(events_));
    detail::on_rank_0(world, "timeline", [&] {
      std::string trace;
      for (detail::Packet& packet : packets)
        trace += detail::text(trace.empty() ? "{\"traceEvents\":[\n" : ",", packet.bytes());
      detail::replace_file(path_, [&](const detail::Path& draft) {
        detail::File::to_write(draft).write(0, detail::bytes_in(trace + "]}\n"));
      });
    });
  }

  void on_start(Run& run) override { start(run.world()); }

  void on_step(Run& run, const StepReport& report) override {
    if (++recorded_ > steps_) return;
    const auto after = [&](double seconds) {
      return report.start + std::chrono::round<Clock::duration>(Seconds(seconds));
    };
    const Times& times = report.seconds;
    last_step_end_ = after(times.all());
    add("step", report.start, last_step_end_,
        {{"step", static_cast<double>(report.step)},
         {"loss", report.loss},
         {"bytes_sent", static_cast<double>(report.result.bytes_sent)}});
    add("load", report.start, after(times.loading));
    add("compute", after(times.loading), after(times.loading + times.computing));
    add("exchange and update", after(times.loading + times.computing), last_step_end_);
    if (recorded_ == steps_) write(run.world());
  }

  [[nodiscard]] bool talks_at(std::int64_t /*step*/) const override { return recorded_ + 1 == steps_; }

  void on_epoch(Run& /*run*/, const EpochReport& report) override {
    if (recorded_ == 0 || recorded_ >= steps_) return;
    add("validate and report", last_step_end_, Clock::now(), {{"epoch", static_cast<double>(report.epoch)}});
  }

  void on_end(Run& run) override {
    if (recorded_ > 0 && recorded_ < steps_) write(run.world());
  }

 private:
  void require_started() const {
    if (events_.empty()) throw InvalidArgument("a Timeline without a Trainer needs a call of start first.");
  }

  std::filesystem::path path_;
  Count steps_;
  Clock::time_point origin_, last_step_end_;
  int rank_ = 0;
  std::int64_t recorded_ = 0;
  std::string events_;  ///< A line for each, with a comma in front of all but the first.
};

}  // namespace gradwire
