#pragma once

#include <cstdint>
#include <exception>
#include <filesystem>
#include <memory>
#include <utility>

#include "gradwire/io/joint_io.hpp"
#include "gradwire/io/path_lock.hpp"
#include "gradwire/io/run_mark.hpp"
#include "gradwire/train/callback.hpp"

namespace gradwire {

struct LogRecord {
  Count epoch = 0;
  Count step = 0;
  NamedValues values;
};

/// The base of the logs. As a callback on every rank, it has rank 0 write each epoch's report, and a step's
/// report every `every_steps` steps. Without a `Trainer`, call `write` on one rank.
///
/// Its state says how far the log had come, so a resumed run drops what was logged after its checkpoint. A
/// new run starts the log anew, and gives an earlier text log a name such as log.csv.before-1. The report of
/// an epoch that was cut short stays only until a longer run goes on with that epoch.
class Log : public Callback {
 public:
  /// Throws if another process is writing to the same log.
  void write(const LogRecord& record) {
    prepare();
    append(record, mark_);
    mark_.step = record.step;
  }

  void on_start(Run& run) final {
    const std::int64_t step = run.position().step;
    const bool known = mark_.step >= 0;
    mark_ = {step, step == 0 ? 0 : mark_.lines};
    if (step > 0 && !known) mark_.lines = Mark::all_lines;
    if (before_partial_.step > step) before_partial_ = {};
    failure_ = nullptr;
    open_ = false;
    detail::on_rank_0(run.world(), "log", [&, this] {
      if (run.world().is_newcomer()) return;
      if (const auto warning = lock_ ? lock_->acquire() : std::nullopt) run.world().channel().warn(*warning);
      open(mark_);
      open_ = true;
      if (lock_ && run.world().swarm()) run_mark().set(run.world().swarm()->run_id());
    });
    has_lock_ = true;
    drops_partial_ = before_partial_.step >= 0;
  }

  [[nodiscard]] bool talks_at(std::int64_t step) const final {
    return every_steps_ > 0 && step % every_steps_ == 0;
  }

  /// No rank waits to hear whether the record could be written. If not, the run stops, and `fit` throws.
  void on_step(Run& run, const StepReport& report) final {
    if (!talks_at(report.step)) return;
    const detail::StepMeans& means = run.means_of(report);
    if (!means.is_writer) return follow(report.step);
    if (failure_) return;
    LogRecord record{report.epoch,
                     report.step,
                     {{"step/loss", means.loss},
                      {"step/lr", report.lr},
                      {"step/grad_norm", means.grad_norm},
                      {"step/loss_scale", report.loss_scale},
                      {"step/total_seconds", run.totals().seconds},
                      {"step/total_bytes_sent", means.bytes_sent}}};
    if (run.world().swarm()) record.values["step/members"] = means.ranks;
    try {
      take_over(run);
      write(record);
    } catch (const std::exception&) {
      if (run.world().swarm()) throw;  // The next member takes its place.
      failure_ = std::current_exception();
      run.stop();
    }
  }

  void on_epoch(Run& run, const EpochReport& report) final {
    detail::on_rank_0(run.world(), "log", [&, this] {
      if (failure_) std::rethrow_exception(failure_);
      const LogRecord record{report.epoch, report.step, report.values()};
      take_over(run);
      report.whole ? write(record) : write_partial(record);
    });
    if (run.world().rank() != 0) follow(report.step);
  }

  void on_end(Run& run) override {
    has_lock_ = drops_partial_ = false;
    if (lock_) lock_->release();
    detail::on_rank_0(run.world(), "log", [this] {
      if (failure_) std::rethrow_exception(failure_);
    });
  }

  void visit_state(StateVisitor visit) final {
    const Mark before = mark_;
    const std::string name = "log " + path_.filename().string();
    visit(detail::state_of_fields<std::int64_t>(name, mark_, Spread::same));
    const std::string partial_name = name + " before a partial epoch";
    State partial = detail::state_of_fields<std::int64_t>(partial_name, before_partial_, Spread::same);
    partial.optional = true;
    visit(partial);
    open_ = open_ && mark_.step == before.step && mark_.lines == before.lines;
  }

 protected:
  struct Mark {
    static constexpr std::int64_t all_lines = INT64_MAX;

    std::int64_t step = -1;
    std::int64_t lines = 0;
  };

  /// With `every_steps` of 0, it logs only epochs. A `lock_file` keeps other jobs from writing to `path`.
  Log(std::filesystem::path path, Count every_steps, const std::filesystem::path& lock_file = {})
      : path_(std::move(path)), every_steps_(every_steps) {
    if (!lock_file.empty()) lock_ = std::make_shared<detail::PathLock>(path_, lock_file);
    detail::require_at_least("a log's every_steps", every_steps, 0);
  }

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

 private:
  void prepare() {
    if (lock_) has_lock_ ? lock_->renew() : void(lock_->acquire());
    if (!open_) open(mark_);
    open_ = true;
    if (!std::exchange(drops_partial_, false)) return;
    mark_ = std::exchange(before_partial_, {});
    drop_partial(mark_);
  }

  void write_partial(const LogRecord& record) {
    prepare();
    mark_.step = record.step;
    before_partial_ = mark_;
    append_partial(record, mark_);
  }

  /// On a rank that does not write, and may have to continue the log later.
  void follow(std::int64_t step) {
    mark_ = {step, Mark::all_lines};
    before_partial_ = {};
    open_ = drops_partial_ = false;
  }

  [[nodiscard]] detail::RunMark run_mark() const { return detail::RunMark::beside(path_); }

  /// A member of a swarm that has become its rank 0 may find another run's log, and then starts anew.
  void take_over(const Run& run) {
    const auto& swarm = run.world().swarm();
    if (open_ || !lock_ || !swarm || run_mark().names(swarm->run_id())) return;
    mark_ = {0, 0};
    has_lock_ = drops_partial_ = false;
    prepare();
    has_lock_ = true;
    run_mark().set(swarm->run_id());
  }

  /// Opens the log, and drops all that came after `mark`.
  virtual void open(Mark& mark) = 0;
  virtual void append(const LogRecord& record, Mark& mark) = 0;
  /// Appends the report of an epoch that was cut short.
  virtual void append_partial(const LogRecord& record, Mark& mark) { append(record, mark); }
  /// Drops the report of an epoch that was cut short. `mark` is the one from before that report, with the
  /// report's step.
  virtual void drop_partial(Mark& mark) { open(mark); }

  std::filesystem::path path_;
  Count every_steps_;
  std::shared_ptr<detail::PathLock> lock_;
  Mark mark_;
  Mark before_partial_;         ///< The step is -1 unless the log ends with the report of a partial epoch.
  std::exception_ptr failure_;  ///< Of a step's record, on rank 0.
  bool open_ = false;
  bool has_lock_ = false;  ///< Is true within a `fit` whose rank 0 has got the lock.
  /// Is true from the start of a `fit` that goes on with a partial epoch.
  bool drops_partial_ = false;
};

}  // namespace gradwire
