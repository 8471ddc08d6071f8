#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <utility>

#include "gradwire/strategy/server/connection.hpp"
#include "gradwire/train/run_plan.hpp"

namespace gradwire::detail {

enum class PassEnd : std::uint8_t {
  reached,  ///< The pass, the epoch or the run has reached its last step.
  stopped,
  exhausted  ///< No rank's stream has a batch left.
};

/// One pass over the data where servers assign the batches. A worker may get several batches of one step and
/// none of another, but it reports every step once and in order, so that callbacks run as in lock-step.
class AssignedPass {
 public:
  /// `at` is the loop's position, and `idle` is the report of a step at which this worker had no batch.
  AssignedPass(RemoteConnection& servers, const RunPlan& plan, const Position& at, const StepReport& idle)
      : servers_(&servers), plan_(&plan), at_(&at), pass_(at.pass), recent_{at}, pending_(idle) {}

  /// All workers call this together, and it ends with a barrier. `work` computes one rank's batch at some
  /// position, and steps. `finish` advances the loop's position past a step.
  PassEnd run(FunctionRef<StepReport(const Position&, int)> work,
              FunctionRef<void(const StepReport&)> finish) {
    servers_->reassign(at_->step);
    while (goes_on()) {
      const Assignment assignment = servers_->assignment();
      if (at_->step < assignment.step) {
        finish(take_report());
        recent_.push_back(*at_);
      } else if (assignment.over) {
        break;
      } else {
        while (recent_.front().step < assignment.first) recent_.pop_front();
        const auto index = static_cast<std::size_t>(assignment.step - recent_.front().step);
        add(work(assignment.data_rank == Assignment::no_batch ? *at_ : recent_[index], assignment.data_rank));
      }
    }
    servers_->barrier(at_->step);
    if (at_->step >= servers_->assignment().stop) return PassEnd::stopped;
    return goes_on() ? PassEnd::exhausted : PassEnd::reached;
  }

 private:
  [[nodiscard]] bool goes_on() const {
    return at_->pass == pass_ && plan_->has_step(*at_) && at_->step < servers_->assignment().stop;
  }

  /// Merges `report` into the pending one, which sums up the assignments since the last reported step.
  void add(StepReport report) {
    const std::int64_t count = pending_.count + report.count;
    if (pending_.count > 0) {
      report.loss = (pending_.loss * static_cast<double>(pending_.count) +
                     report.loss * static_cast<double>(report.count)) /
                    static_cast<double>(count);
    }
    if (pending_.seconds.all() > 0) report.start = pending_.start;
    report.samples += pending_.samples;
    report.count = count;
    report.seconds += pending_.seconds;
    report.result.bytes_sent += pending_.result.bytes_sent;
    pending_ = report;
  }

  StepReport take_report() {
    StepReport report = std::exchange(pending_, {.steps = pending_.steps,
                                                 .lr = pending_.lr,
                                                 .loss_scale = pending_.loss_scale,
                                                 .result{.grad_norm = pending_.result.grad_norm}});
    report.epoch = at_->epoch + 1;
    report.step = at_->step + 1;
    if (report.seconds.all() == 0) report.start = std::chrono::steady_clock::now();
    return report;
  }

  RemoteConnection* servers_;
  const RunPlan* plan_;
  const Position* at_;
  std::int64_t pass_;
  std::deque<Position> recent_;  ///< The positions since the earliest step that can still be assigned.
  StepReport pending_;
};

}  // namespace gradwire::detail
