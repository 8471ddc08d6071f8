#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "gradwire/core/algorithms.hpp"
#include "gradwire/strategy/server/config.hpp"
#include "gradwire/strategy/server/protocol.hpp"

namespace gradwire::detail {

/// Decides, event by event, whose pushes are applied, who gets a reply, and which batch each worker computes
/// next. It has no clock and sees no weights, so the schedulers of all servers decide alike.
///
/// Steps are assigned in blocks of `period`. In a round, all workers have the same block. Otherwise each push
/// draws the next ticket, and a block has one ticket for each worker that the run began with.
class PushScheduler {
 public:
  struct Decision {
    std::vector<int> counted;   ///< The workers whose pushes form one update, in this order.
    std::vector<int> answered;  ///< The workers that get a reply after that update.
  };

  GRADWIRE_COLD PushScheduler(const ServerConfig& config, std::span<Rpc> rpcs)
      : config_(&config), rpcs_(rpcs), workers_(rpcs.size()) {
    decision_.counted.reserve(rpcs.size());
    decision_.answered.reserve(rpcs.size());
    reassign(0);
  }

  /// Decides on one event. It also fills in the replies, except for the weights and the update's result.
  const Decision& handle(const ServerEvent& event) {
    decision_.counted.clear();
    decision_.answered.clear();
    if (event.kind == ServerEvent::tick) {
      wake_exhausted(0);
      for_each(Status::at_barrier, [&, this](int worker) {
        rpc(worker).reply.again = true;
        answer(worker);
      });
    } else if (present(event.worker)) {
      if (event.kind == ServerEvent::loss) {
        at(event.worker) = {Status::gone};
        ++lost_;
      } else {
        handle_request(event.worker);
      }
      resolve();
    }
    return decision_;
  }

  [[nodiscard]] bool present(int worker) const { return at(worker).status != Status::gone; }
  [[nodiscard]] bool working(int worker) const { return at(worker).status == Status::working; }
  [[nodiscard]] bool over() const { return count(Status::gone) == worker_count(); }
  /// Whether some worker is waiting for those that are still computing.
  [[nodiscard]] bool awaits_workers() const {
    return count(Status::in_round) > 0 || any_of(workers_, [](const Worker& each) { return each.waits; });
  }
  [[nodiscard]] std::int64_t version() const { return version_; }

  /// The number of updates that a worker has missed.
  [[nodiscard]] std::int64_t delay_of(int worker) const { return version_ - at(worker).version; }

  /// Restores a worker's state when a simulation is resumed.
  void restore(int worker, std::int64_t delay, bool in_round) {
    at(worker).version = version_ - delay;
    at(worker).status = in_round ? Status::in_round : Status::working;
  }

  /// Whether more workers were lost than the rest can do without.
  [[nodiscard]] bool too_many_lost() const {
    return lost_ > (config_->options.asynchronous ? worker_count() - 1
                                                  : static_cast<int>(config_->options.backup_workers));
  }

 private:
  enum class Status : std::uint8_t { working, in_round, exhausted, at_barrier, gone };

  struct Worker {
    Status status = Status::working;
    bool waits = false;        ///< The worker is exhausted or at a barrier, even if it was just woken.
    std::int64_t version = 0;  ///< The version of the weights that the worker holds.
    std::int64_t lease = 1;
    Assignment assignment{};
  };

  [[nodiscard]] int worker_count() const { return static_cast<int>(workers_.size()); }
  [[nodiscard]] const Worker& at(int worker) const { return workers_[static_cast<std::size_t>(worker)]; }
  Worker& at(int worker) { return workers_[static_cast<std::size_t>(worker)]; }
  [[nodiscard]] Rpc& rpc(int worker) const { return rpcs_[static_cast<std::size_t>(worker)]; }
  [[nodiscard]] int count(Status status) const {
    return static_cast<int>(count_if(workers_, [&](const Worker& each) { return each.status == status; }));
  }

  void for_each(Status status, FunctionRef<void(int)> use) const {
    for (int worker = 0; worker < worker_count(); ++worker) {
      if (at(worker).status == status) use(worker);
    }
  }

  void answer(int worker) {
    const RequestType type = rpc(worker).request.type;
    if (type == RequestType::pull || (type == RequestType::push && !config_->elastic))
      at(worker).version = version_;
    at(worker).status = Status::working;
    at(worker).assignment.stop = stop_;
    rpc(worker).reply.assignment = at(worker).assignment;
    decision_.answered.push_back(worker);
  }

  void handle_request(int worker) {
    at(worker).lease = rpc(worker).request.lease;
    switch (rpc(worker).request.type) {
      case RequestType::push: return handle_push(worker);
      case RequestType::check_for_stop: return handle_stop_check(worker);
      case RequestType::barrier:
      case RequestType::reassign:
        at(worker).status = Status::at_barrier;
        at(worker).waits = true;
        return;
      case RequestType::leave: at(worker) = {Status::gone}; return;
      case RequestType::write:
        if (rpc(worker).request.exact) at(worker).version = ++version_;
        return answer(worker);
      default: return answer(worker);
    }
  }

  /// Returns the step at which a worker must check for a stop, which is at most the end of its block.
  [[nodiscard]] std::int64_t lease_end(int worker, std::int64_t step) const {
    return std::min(step + at(worker).lease, (step / config_->period + 1) * config_->period);
  }

  /// A stop is set for the first step that no worker can pass without hearing of it.
  void handle_stop_check(int worker) {
    const Request& request = rpc(worker).request;
    if (request.stop && stop_ == never) {
      at(worker).assignment.report_by = request.step;
      stop_ = reached_;
      for (int other = 0; other < worker_count(); ++other) {
        if (present(other)) stop_ = std::max(stop_, at(other).assignment.report_by);
      }
    }
    at(worker).assignment.report_by = lease_end(worker, request.step);
    answer(worker);
  }

  void handle_push(int worker) {
    const Request& request = rpc(worker).request;
    const ServerOptions& options = config_->options;
    Reply& reply = rpc(worker).reply;
    // Elastic workers that a load has put at a later step say so only here, unless a `Trainer` reassigns
    // them.
    if (config_->elastic && !options.asynchronous && !request.exhausted)
      block_ = std::max(block_, request.step / config_->period);
    if (request.stop)
      stop_ = std::min(stop_, start_of(options.asynchronous ? (ticket_ + worker_count() - 1) / worker_count()
                                                            : block_ + 1));
    reached_ = std::max(reached_, request.step + (request.samples > 0 && !request.exhausted ? 1 : 0));
    at(worker).waits = request.exhausted;
    reply.delay = delay_of(worker);
    const bool late =
        reply.delay > (options.asynchronous ? std::int64_t{options.max_delay.value_or(never)} : 0);
    reply.dropped = late && request.has_gradient();
    if (!options.asynchronous && !late && (!request.exhausted || request.has_gradient())) {
      at(worker).status = Status::in_round;
      return;
    }
    if (request.has_gradient() && !late) {
      decision_.counted.push_back(worker);
      ++version_;
    }
    release(worker);
  }

  /// Answers a worker's push with its next assignment. An exhausted worker waits instead.
  void release(int worker) {
    at(worker).status = Status::exhausted;
    if (rpc(worker).request.exhausted) return;
    assign_next(worker);
    answer(worker);
  }

  /// Ends the round, the pass or the barrier if all the workers that it needs have come.
  void resolve() {
    std::int64_t contributors = 0;
    for_each(Status::in_round,
             [&, this](int worker) { contributors += rpc(worker).request.samples > 0 ? 1 : 0; });
    const auto all_wait = [&, this] { return count(Status::working) == 0; };
    if (count(Status::in_round) > 0 &&
        (all_wait() || contributors >= worker_count() - config_->options.backup_workers))
      close_round();
    if (count(Status::at_barrier) == 0) {
      if (all_wait()) wake_exhausted(reached_, true);
    } else if (count(Status::exhausted) > 0) {
      for_each(Status::at_barrier, [&, this](int worker) { wake_exhausted(rpc(worker).request.step); });
    } else if (all_wait()) {
      end_barrier();
    }
  }

  void close_round() {
    ++version_;
    for_each(Status::in_round, [&](int worker) { decision_.counted.push_back(worker); });
    if (!all_of(decision_.counted, [&, this](int worker) { return rpc(worker).request.exhausted; })) ++block_;
    for (const int worker : decision_.counted) release(worker);
  }

  /// Answers the exhausted workers without a batch: to bring them to a barrier at `step`, to renew their
  /// deadlines, or to tell them that the pass is `over`.
  void wake_exhausted(std::int64_t step, bool over = false) {
    for_each(Status::exhausted, [&, this](int worker) {
      const std::int64_t next = std::max(step, rpc(worker).request.step);
      at(worker).assignment = {next, next, never, next, Assignment::no_batch, over};
      at(worker).waits = !over;
      answer(worker);
    });
  }

  void end_barrier() {
    int free_channel = 0;
    std::int64_t reassign_from = -1;
    for_each(Status::at_barrier, [&, this](int worker) {
      const Request& request = rpc(worker).request;
      free_channel = std::max(free_channel, request.free_channel);
      if (request.type == RequestType::reassign) reassign_from = request.step;
    });
    if (reassign_from >= 0) reassign(reassign_from);
    for_each(Status::at_barrier, [&, this](int worker) {
      rpc(worker).reply.free_channel = free_channel;
      at(worker).waits = false;
      answer(worker);
    });
  }

  void reassign(std::int64_t step) {
    first_step_ = reached_ = step;
    block_ = step / config_->period;
    ticket_ = block_ * worker_count();
    stop_ = never;
    for (int worker = 0; worker < worker_count(); ++worker) {
      if (present(worker)) assign_next(worker);
    }
  }

  void assign_next(int worker) {
    const bool by_ticket = config_->options.asynchronous;
    const std::int64_t step = start_of(by_ticket ? ticket_ / worker_count() : block_);
    at(worker).assignment = {step, step, never, lease_end(worker, step),
                             by_ticket ? static_cast<int>(ticket_++ % worker_count()) : worker};
  }

  [[nodiscard]] std::int64_t start_of(std::int64_t block) const {
    return std::max(first_step_, block * config_->period);
  }

  const ServerConfig* config_;
  std::span<Rpc> rpcs_;
  std::vector<Worker> workers_;
  Decision decision_;
  std::int64_t version_ = 0;  ///< The number of updates so far.
  std::int64_t first_step_ = 0, block_ = 0, ticket_ = 0;
  std::int64_t reached_ = 0;  ///< The step after the last one that any worker has come to.
  std::int64_t stop_ = never;
  int lost_ = 0;
};

}  // namespace gradwire::detail
