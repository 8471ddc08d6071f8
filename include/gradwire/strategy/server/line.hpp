#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "gradwire/comm/backend.hpp"
#include "gradwire/strategy/server/protocol.hpp"

namespace gradwire::detail {

/// A worker's way to its servers. It has a box for each.
class Line {
 public:
  virtual ~Line() = default;

  [[nodiscard]] virtual std::span<Box> boxes() = 0;
  /// Sends the boxes' requests, and waits for their replies.
  virtual void call(std::string_view operation) = 0;

  /// Gives every box the same request, without a payload.
  void address(const Request& request) {
    for (Box& box : boxes()) box.request = request;
  }
};

/// The line of a worker that is a rank.
class ChannelLine final : public Line, public Dealer {
 public:
  /// The channel's ranks are the servers and then this worker. `workers` is replaced when some have gone.
  GRADWIRE_COLD ChannelLine(std::unique_ptr<Channel> channel, std::vector<Box> boxes, AnyBackend& workers,
                            Seconds silence)
      : channel_(std::move(channel)),
        boxes_(std::move(boxes)),
        workers_(&workers),
        members_(workers.channel().group().members()),
        turn_{.seat = workers.rank()},
        silence_(silence) {}

  ChannelLine(const ChannelLine&) = delete;
  ChannelLine& operator=(const ChannelLine&) = delete;

  GRADWIRE_COLD ~ChannelLine() override {
    if (channel_->link().in_forked_child()) return;
    try {
      if (std::uncaught_exceptions() > exceptions_ && !left_)
        channel_->run("step", [] { throw Error("an exception ended its work."); });
      leave();
    } catch (...) {  // NOLINT(bugprone-empty-catch): the error is for the servers
    }
  }

  [[nodiscard]] std::span<Box> boxes() override { return boxes_; }

  void call(std::string_view operation) override {
    if (left_) throw InvalidArgument(text(operation, " was called after leave."));
    const Ask ask = boxes_[0].request.ask;
    for (Box& box : boxes_) {
      box.request.lease = lease_;
      if (ask != Ask::push && ask != Ask::check_in) continue;
      box.request.step = turn_.step;
      box.request.dry = dry_;
    }
    channel_->run(operation, [&] {
      send_requests();
      receive_replies();
    });
    answered_ = std::chrono::steady_clock::now();
    const Turn& turn = boxes_[0].reply.turn;
    turn_.stop = turn.stop;
    if (ask == Ask::check_in) turn_.report_by = turn.report_by;
    if (ask != Ask::push && ask != Ask::deal) return;
    turn_ = turn;
    dry_ = false;
    last_report_ = {turn_.step, answered_};
  }

  /// After a step that did not speak to the servers. In a long period it does so every few seconds, and at
  /// once for a `stop`. Its bytes are not counted, since their number depends on timing.
  void check_in(bool stop) {
    if (turn_.step < turn_.report_by && (!stop || turn_.stop != never)) return keep_alive();
    const Seconds since = std::chrono::steady_clock::now() - last_report_.time;
    lease_ = steps_to_next_stop_check(std::clamp<std::int64_t>(turn_.step - last_report_.step, 1, lease_),
                                      since.count());
    call_uncounted({.ask = Ask::check_in, .stop = stop}, "a check for a stop");
    last_report_ = {turn_.step, answered_};
  }

  void keep_alive() override {
    if (std::chrono::steady_clock::now() - answered_ < silence_ / 4) return;
    call_uncounted({.ask = Ask::ping}, "a sign of life");
  }

  void leave() {
    if (std::exchange(left_, true)) return;
    address({.ask = Ask::leave});
    channel_->run("leave", [&] { send_requests(); });
  }

  [[nodiscard]] int seats() const override { return static_cast<int>(members_.size()); }
  [[nodiscard]] Turn turn() const override { return turn_; }
  void run_dry() override { dry_ = true; }
  [[nodiscard]] bool dry() const { return dry_; }
  /// After steps that did not speak to the servers.
  void advance(std::int64_t steps = 1) { turn_.step += steps; }

  void meet(std::int64_t step) override { attend(Ask::meet, step); }
  void deal(std::int64_t step) override { attend(Ask::deal, step); }
  /// Between two meetings, so that no worker pushes meanwhile.
  void while_all_rest(FunctionRef<void()> body) {
    meet_again();
    body();
    meet_again();
  }

  void meet_again() { meet(met_at_); }

  /// In both directions.
  [[nodiscard]] std::uint64_t bytes() const { return channel_->bytes_sent() + received_ - uncounted_; }

 private:
  struct Report {
    std::int64_t step = 0;
    std::chrono::steady_clock::time_point time = std::chrono::steady_clock::now();
  };

  void call_uncounted(const Request& request, std::string_view operation) {
    const std::uint64_t before = bytes();
    address(request);
    call(operation);
    uncounted_ += bytes() - before;
  }

  void transfer(FunctionRef<void(Group&, int, Box&)> list) {
    Group& group = channel_->host().group();
    for (int server = 0; server < std::ssize(boxes_); ++server)
      list(group, server, boxes_[static_cast<std::size_t>(server)]);
    group.transfer();
  }

  void send_requests() {
    transfer(
        [](Group& group, int to, Box& box) { group.send(to, std::as_bytes(std::span(&box.request, 1))); });
    transfer([](Group& group, int to, Box& box) { group.send(to, box.payload(box.request.bytes)); });
  }

  void receive_replies() {
    transfer([](Group& group, int from, Box& box) {
      group.receive(from, std::as_writable_bytes(std::span(&box.reply, 1)));
    });
    transfer([](Group& group, int from, Box& box) { group.receive(from, box.payload(box.reply.bytes)); });
    for (const Box& box : boxes_) received_ += sizeof box.reply + box.reply.bytes;
  }

  /// If some have gone, the rest open a channel of their own, and meet again so that all know it to be open.
  void attend(Ask ask, std::int64_t step) {
    met_at_ = step;
    for (;; ask = Ask::meet) {
      address({.ask = ask, .free_channel = channel_->link().next_channel, .step = step});
      do call("a meeting of the workers");
      while (boxes_[0].reply.again);
      const std::span<const std::byte> came = boxes_[0].payload(members_.size());
      if (std::ranges::count(came, std::byte{1}) == workers_->size()) return;
      std::vector<int> members;
      for (std::size_t i = 0; i < came.size(); ++i) {
        if (came[i] == std::byte{1}) members.push_back(members_[i]);
      }
      // What was built on the old world may still point into its channel.
      former_.push_back(*workers_);
      *workers_ = AnyBackend(workers_->channel().open_among(members, boxes_[0].reply.free_channel));
    }
  }

  std::unique_ptr<Channel> channel_;
  std::vector<Box> boxes_;
  AnyBackend* workers_;
  std::vector<AnyBackend> former_;
  std::vector<int> members_;  ///< All workers, as ranks of the whole world.
  Turn turn_;
  Seconds silence_;
  std::chrono::steady_clock::time_point answered_ = std::chrono::steady_clock::now();
  std::int64_t met_at_ = 0;
  Report last_report_;
  std::int64_t lease_ = 1;
  std::uint64_t received_ = 0, uncounted_ = 0;
  bool dry_ = false, left_ = false;
  int exceptions_ = std::uncaught_exceptions();
};

}  // namespace gradwire::detail
