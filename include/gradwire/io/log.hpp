#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <span>
#include <utility>

#include "gradwire/io/clerk.hpp"
#include "gradwire/train/callback.hpp"

namespace gradwire {

struct LogRecord {
  Count epoch = 0;
  Count step = 0;
  NamedValues values;
};

/// The base of the logs. As a callback on every rank, it has rank 0 write each epoch's report, and every so
/// many steps that step's. Without a `Trainer`, call `write` on one rank.
///
/// Its state says how far it had come, so a resumed run drops what was logged after its checkpoint. A new run
/// starts the log anew, and gives an earlier text log a name such as log.csv.before-1.
class Log : public Callback {
 public:
  void write(const LogRecord& record) {
    if (!std::exchange(open_, true)) open(mark_);
    append(record, mark_);
    mark_.step = record.step;
  }

  void on_start(Run& run) final {
    const std::int64_t step = run.position().step;
    const bool known = mark_.step >= 0;
    mark_ = {step, step == 0 ? 0 : mark_.lines};
    if (step > 0 && !known) mark_.lines = Mark::all_lines;
    detail::on_rank_0(run.world(), "log", [&] { open(mark_); });
    open_ = run.world().rank() == 0;
  }

  [[nodiscard]] bool talks_at(std::int64_t step) const final {
    return every_steps_ > 0 && step % every_steps_ == 0;
  }

  void on_step(Run& run, const StepReport& report) final {
    if (!talks_at(report.step)) return;
    const Totals totals = run.totals();
    const auto samples = static_cast<double>(report.samples);
    std::array sums{report.loss * samples, totals.bytes_sent, samples,
                    samples > 0 ? report.result.grad_norm * samples : 0};
    run.world().all_reduce(sums);
    write_for_all(run, {report.epoch,
                        report.step,
                        {{"step/loss", sums[0] / sums[2]},
                         {"step/lr", report.lr},
                         {"step/grad_norm", sums[3] / sums[2]},
                         {"step/loss_scale", report.loss_scale},
                         {"step/total_seconds", totals.seconds},
                         {"step/total_bytes_sent", sums[1] / run.world().size()}}});
  }

  void on_epoch(Run& run, const EpochReport& report) final {
    write_for_all(run, {report.epoch, report.step, report.values()});
  }

  void visit_state(StateVisitor visit) final {
    const Mark before = mark_;
    const std::string name = "log " + path_.filename().string();
    visit(detail::state_of_fields<std::int64_t>(name, mark_, Spread::same));
    open_ = open_ && mark_.step == before.step && mark_.lines == before.lines;
  }

 protected:
  struct Mark {
    static constexpr std::int64_t all_lines = INT64_MAX;

    std::int64_t step = -1;
    std::int64_t lines = 0;
  };

  /// With `every_steps` of 0, it logs only epochs.
  Log(std::filesystem::path path, Count every_steps) : path_(std::move(path)), every_steps_(every_steps) {
    detail::require_at_least("a log's every_steps", every_steps, 0);
  }

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

 private:
  void write_for_all(Run& run, const LogRecord& record) {
    detail::on_rank_0(run.world(), "log", [&] { write(record); });
    // Should rank 0 be lost, another goes on with its log.
    if (run.world().rank() != 0) mark_ = {record.step, Mark::all_lines};
  }

  /// Drops all that came after `mark`.
  virtual void open(Mark& mark) = 0;
  virtual void append(const LogRecord& record, Mark& mark) = 0;

  std::filesystem::path path_;
  Count every_steps_;
  Mark mark_;
  bool open_ = false;
};

}  // namespace gradwire
