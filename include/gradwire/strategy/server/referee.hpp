#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "gradwire/strategy/server/charter.hpp"
#include "gradwire/strategy/server/protocol.hpp"

namespace gradwire::detail {

/// Decides, event by event, whose pushes are applied, who gets a reply and what turn comes with it. It has no
/// clock and sees no weights, so every server's referee decides alike.
///
/// Steps are dealt in blocks of `period`. In a round, all workers have the same block. Otherwise each push
/// draws the next ticket, and as many tickets as there were workers make up a block.
class Referee {
 public:
  struct Ruling {
    std::vector<int> counted;   ///< Their pushes are one update, in this order.
    std::vector<int> answered;  ///< After that update.
  };

  GRADWIRE_COLD Referee(const Charter& charter, std::span<Box> boxes)
      : charter_(&charter), boxes_(boxes), workers_(boxes.size()) {
    ruling_.counted.reserve(boxes.size());
    ruling_.answered.reserve(boxes.size());
    deal(0);
  }

  /// It also fills in the replies, all but their weights and what comes of the update.
  const Ruling& hear(const ServerEvent& event) {
    ruling_.counted.clear();
    ruling_.answered.clear();
    if (event.kind == ServerEvent::tick) {
      wake_dry(0);
      for_each(Status::meeting, [&](int worker) {
        box(worker).reply.again = true;
        answer(worker);
      });
    } else if (present(event.worker)) {
      event.kind == ServerEvent::loss ? lose(event.worker) : hear_request(event.worker);
      resolve();
    }
    return ruling_;
  }

  [[nodiscard]] bool present(int worker) const { return at(worker).status != Status::gone; }
  [[nodiscard]] bool working(int worker) const { return at(worker).status == Status::working; }
  [[nodiscard]] bool over() const { return count(Status::gone) == seats(); }
  /// Whether some worker's progress depends on those that are working.
  [[nodiscard]] bool awaits_workers() const {
    return count(Status::in_round) > 0 || std::ranges::any_of(workers_, &Worker::waits);
  }
  [[nodiscard]] std::int64_t version() const { return version_; }

  /// The updates that a worker has missed.
  [[nodiscard]] std::int64_t delay_of(int worker) const { return version_ - at(worker).version; }

  /// For a simulation that is resumed.
  void restore(int worker, std::int64_t delay, bool in_round) {
    at(worker).version = version_ - delay;
    at(worker).status = in_round ? Status::in_round : Status::working;
  }

  /// Whether more workers were lost than the rest can do without.
  [[nodiscard]] bool beyond_repair() const {
    return lost_ > (charter_->options.asynchronous ? seats() - 1
                                                   : static_cast<int>(charter_->options.backup_workers));
  }

 private:
  enum class Status : std::uint8_t { working, in_round, dry, meeting, gone };

  struct Worker {
    Status status = Status::working;
    bool waits = false;        ///< It is dry or in a meeting, if for the moment awake.
    std::int64_t version = 0;  ///< Of the weights that it has.
    std::int64_t lease = 1;
    Turn turn{};
  };

  [[nodiscard]] int seats() const { return static_cast<int>(workers_.size()); }
  [[nodiscard]] const Worker& at(int worker) const { return workers_[static_cast<std::size_t>(worker)]; }
  Worker& at(int worker) { return workers_[static_cast<std::size_t>(worker)]; }
  [[nodiscard]] Box& box(int worker) const { return boxes_[static_cast<std::size_t>(worker)]; }
  [[nodiscard]] int count(Status status) const {
    return static_cast<int>(std::ranges::count(workers_, status, &Worker::status));
  }

  void for_each(Status status, FunctionRef<void(int)> use) const {
    for (int worker = 0; worker < seats(); ++worker) {
      if (at(worker).status == status) use(worker);
    }
  }

  void answer(int worker) {
    const Ask ask = box(worker).request.ask;
    if (ask == Ask::pull || (ask == Ask::push && !charter_->elastic)) at(worker).version = version_;
    at(worker).status = Status::working;
    at(worker).turn.stop = stop_;
    box(worker).reply.turn = at(worker).turn;
    ruling_.answered.push_back(worker);
  }

  void hear_request(int worker) {
    at(worker).lease = box(worker).request.lease;
    switch (box(worker).request.ask) {
      case Ask::push: return hear_push(worker);
      case Ask::check_in: return hear_check_in(worker);
      case Ask::meet:
      case Ask::deal:
        at(worker).status = Status::meeting;
        at(worker).waits = true;
        return;
      case Ask::leave: at(worker) = {Status::gone}; return;
      case Ask::write:
        if (box(worker).request.exact) at(worker).version = ++version_;
        return answer(worker);
      default: return answer(worker);
    }
  }

  void lose(int worker) {
    at(worker) = {Status::gone};
    ++lost_;
  }

  /// Once a worker has to report, or else at the end of its block.
  [[nodiscard]] std::int64_t lease_end(int worker, std::int64_t step) const {
    return std::min(step + at(worker).lease, (step / charter_->period + 1) * charter_->period);
  }

  /// A stop comes at the first step that no worker can pass without hearing of it.
  void hear_check_in(int worker) {
    const Request& request = box(worker).request;
    if (request.stop && stop_ == never) {
      at(worker).turn.report_by = request.step;
      stop_ = reached_;
      for (int other = 0; other < seats(); ++other) {
        if (present(other)) stop_ = std::max(stop_, at(other).turn.report_by);
      }
    }
    at(worker).turn.report_by = lease_end(worker, request.step);
    answer(worker);
  }

  void hear_push(int worker) {
    const Request& request = box(worker).request;
    const ServerOptions& options = charter_->options;
    Reply& reply = box(worker).reply;
    if (request.stop)
      stop_ =
          std::min(stop_, start_of(options.asynchronous ? (ticket_ + seats() - 1) / seats() : block_ + 1));
    reached_ = std::max(reached_, request.step + (request.samples > 0 && !request.dry ? 1 : 0));
    at(worker).waits = request.dry;
    reply.delay = delay_of(worker);
    const bool late =
        reply.delay > (options.asynchronous ? std::int64_t{options.max_delay.value_or(never)} : 0);
    reply.dropped = late && request.gives();
    if (!options.asynchronous && !late && (!request.dry || request.gives())) {
      at(worker).status = Status::in_round;
      return;
    }
    if (request.gives() && !late) {
      ruling_.counted.push_back(worker);
      ++version_;
    }
    release(worker);
  }

  /// After its push.
  void release(int worker) {
    at(worker).status = Status::dry;
    if (box(worker).request.dry) return;
    give_turn(worker);
    answer(worker);
  }

  /// Does what has become due.
  void resolve() {
    std::int64_t givers = 0;
    for_each(Status::in_round, [&](int worker) { givers += box(worker).request.samples > 0 ? 1 : 0; });
    const auto all_wait = [&] { return count(Status::working) == 0; };
    if (count(Status::in_round) > 0 && (all_wait() || givers >= seats() - charter_->options.backup_workers))
      close_round();
    if (count(Status::meeting) == 0) {
      if (all_wait()) end_pass();
    } else if (count(Status::dry) > 0) {
      for_each(Status::meeting, [&](int worker) { wake_dry(box(worker).request.step); });
    } else if (all_wait()) {
      end_meeting();
    }
  }

  void close_round() {
    ++version_;
    for_each(Status::in_round, [&](int worker) { ruling_.counted.push_back(worker); });
    if (!std::ranges::all_of(ruling_.counted, [&](int worker) { return box(worker).request.dry; })) ++block_;
    for (const int worker : ruling_.counted) release(worker);
  }

  /// To come to a meeting at `step`, or just so that their waits do not run out.
  void wake_dry(std::int64_t step, bool over = false) {
    for_each(Status::dry, [&](int worker) {
      const std::int64_t next = std::max(step, box(worker).request.step);
      at(worker).turn = {next, next, never, next, Turn::no_seat, over};
      at(worker).waits = !over;
      answer(worker);
    });
  }

  void end_pass() { wake_dry(reached_, true); }

  void end_meeting() {
    int free_channel = 0;
    std::int64_t deal_from = -1;
    for_each(Status::meeting, [&](int worker) {
      const Request& request = box(worker).request;
      free_channel = std::max(free_channel, request.free_channel);
      if (request.ask == Ask::deal) deal_from = request.step;
    });
    if (deal_from >= 0) deal(deal_from);
    for_each(Status::meeting, [&](int worker) {
      box(worker).reply.free_channel = free_channel;
      at(worker).waits = false;
      answer(worker);
    });
  }

  void deal(std::int64_t step) {
    dealt_from_ = reached_ = step;
    block_ = step / charter_->period;
    ticket_ = block_ * seats();
    stop_ = never;
    for (int worker = 0; worker < seats(); ++worker) {
      if (present(worker)) give_turn(worker);
    }
  }

  void give_turn(int worker) {
    const bool by_ticket = charter_->options.asynchronous;
    const std::int64_t step = start_of(by_ticket ? ticket_ / seats() : block_);
    at(worker).turn = {step, step, never, lease_end(worker, step),
                       by_ticket ? static_cast<int>(ticket_++ % seats()) : worker};
  }

  [[nodiscard]] std::int64_t start_of(std::int64_t block) const {
    return std::max(dealt_from_, block * charter_->period);
  }

  const Charter* charter_;
  std::span<Box> boxes_;
  std::vector<Worker> workers_;
  Ruling ruling_;
  std::int64_t version_ = 0;  ///< Counts updates.
  std::int64_t dealt_from_ = 0, block_ = 0, ticket_ = 0;
  std::int64_t reached_ = 0;  ///< The step after the last one that any worker has come to.
  std::int64_t stop_ = never;
  int lost_ = 0;
};

}  // namespace gradwire::detail
