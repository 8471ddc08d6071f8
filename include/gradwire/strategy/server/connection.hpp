#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <initializer_list>
#include <memory>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "gradwire/comm/backend.hpp"
#include "gradwire/core/algorithms.hpp"
#include "gradwire/strategy/server/protocol.hpp"

namespace gradwire::detail {

/// Ranks that step alone check now and then whether one of them wants to stop. Returns the steps until the
/// next check, about two seconds away, if the last `steps` have taken `seconds`.
inline std::int64_t steps_to_next_stop_check(std::int64_t steps, double seconds) {
  const auto last = static_cast<double>(steps);
  return static_cast<std::int64_t>(std::clamp(2 * last / std::max(seconds, 1e-9), 1.0, 8 * last));
}

/// A worker's connection to its servers, with one `Rpc` for each server.
class ServerConnection {
 public:
  virtual ~ServerConnection() = default;

  [[nodiscard]] virtual std::span<Rpc> rpcs() = 0;
  /// Sends each server its request, and waits for all replies.
  virtual void call(std::string_view operation) = 0;

  /// Sets the same request for every server, without a payload.
  void set_request(const Request& request) {
    for (Rpc& rpc : rpcs()) rpc.request = request;
  }
};

/// The connection of a worker that is a rank of its own. It also holds the worker's current `Assignment`.
class RemoteConnection final : public ServerConnection {
 public:
  /// The channel's ranks are the servers and then this worker. `workers` is replaced when workers have gone.
  GRADWIRE_COLD RemoteConnection(std::unique_ptr<Channel> channel, std::vector<Rpc> rpcs, AnyBackend& workers,
                                 Seconds silence)
      : channel_(std::move(channel)),
        rpcs_(std::move(rpcs)),
        workers_(&workers),
        members_(workers.channel().group().members()),
        assignment_{.data_rank = workers.rank()},
        silence_(silence) {}

  RemoteConnection(const RemoteConnection&) = delete;
  RemoteConnection& operator=(const RemoteConnection&) = delete;

  GRADWIRE_COLD ~RemoteConnection() override {
    if (channel_->link().in_forked_child()) return;
    try {
      if (std::uncaught_exceptions() > exceptions_ && !left_)
        channel_->run("step", [] { throw Error("an exception ended its work."); });
      leave();
    } catch (...) {  // NOLINT(bugprone-empty-catch): the error is for the servers
    }
  }

  [[nodiscard]] std::span<Rpc> rpcs() override { return rpcs_; }

  void call(std::string_view operation) override {
    if (left_) throw InvalidArgument(text(operation, " was called after leave."));
    const RequestType type = rpcs_[0].request.type;
    for (Rpc& rpc : rpcs_) {
      rpc.request.lease = lease_;
      if (type != RequestType::push && type != RequestType::check_for_stop) continue;
      rpc.request.step = assignment_.step;
      rpc.request.exhausted = exhausted_;
    }
    channel_->run(operation, [&] {
      send_rpcs(channel_->host().group(), 0, rpcs_, &Rpc::request);
      receive_rpcs(channel_->host().group(), 0, rpcs_, &Rpc::reply);
    });
    for (const Rpc& rpc : rpcs_) received_ += sizeof rpc.reply + rpc.reply.bytes;
    answered_ = std::chrono::steady_clock::now();
    const Assignment& assignment = rpcs_[0].reply.assignment;
    assignment_.stop = assignment.stop;
    if (type == RequestType::check_for_stop) assignment_.report_by = assignment.report_by;
    if (type != RequestType::push && type != RequestType::reassign) return;
    assignment_ = assignment;
    exhausted_ = false;
    last_report_ = {assignment_.step, answered_};
  }

  /// Call it after a step without a push. It asks the servers every few seconds, and at once for a `stop`.
  /// Its bytes are not counted, since their number depends on timing.
  void check_for_stop(bool stop) {
    if (assignment_.step < assignment_.report_by && (!stop || assignment_.stop != never)) return keep_alive();
    const Seconds since = std::chrono::steady_clock::now() - last_report_.time;
    lease_ = steps_to_next_stop_check(
        std::clamp<std::int64_t>(assignment_.step - last_report_.step, 1, lease_), since.count());
    call_uncounted({.type = RequestType::check_for_stop, .stop = stop}, "a check for a stop");
    last_report_ = {assignment_.step, answered_};
  }

  /// Call it often during long work without steps, which the servers would otherwise take for silence.
  void keep_alive() {
    if (std::chrono::steady_clock::now() - answered_ < silence_ / 4) return;
    call_uncounted({.type = RequestType::ping}, "a sign of life");
  }

  void leave() {
    if (std::exchange(left_, true)) return;
    set_request({.type = RequestType::leave});
    channel_->run("leave", [&] { send_rpcs(channel_->host().group(), 0, rpcs_, &Rpc::request); });
  }

  /// The number of workers that the run began with.
  [[nodiscard]] int worker_count() const { return static_cast<int>(members_.size()); }
  [[nodiscard]] Assignment assignment() const { return assignment_; }
  /// Says that this worker has no more batches until the next `reassign`.
  void mark_exhausted() { exhausted_ = true; }
  [[nodiscard]] bool exhausted() const { return exhausted_; }
  /// Counts steps that the worker has taken without a push.
  void advance(std::int64_t steps = 1) { assignment_.step += steps; }

  /// Waits until all workers that are left have come to `step`. The strategy's world then holds just those.
  void barrier(std::int64_t step) { run_barrier(RequestType::barrier, step); }
  /// A barrier after which the servers assign batches anew from `step`.
  void reassign(std::int64_t step) { run_barrier(RequestType::reassign, step); }
  /// Runs each of `phases` between two barriers, so that no worker pushes or is in another phase meanwhile.
  void between_barriers(std::initializer_list<FunctionRef<void()>> phases) {
    barrier(barrier_step_);
    for (const FunctionRef<void()>& phase : phases) {
      phase();
      barrier(barrier_step_);
    }
  }

  /// The bytes that were sent and received.
  [[nodiscard]] std::uint64_t bytes() const { return channel_->bytes_sent() + received_ - uncounted_; }

 private:
  struct Report {
    std::int64_t step = 0;
    std::chrono::steady_clock::time_point time = std::chrono::steady_clock::now();
  };

  void call_uncounted(const Request& request, std::string_view operation) {
    const std::uint64_t before = bytes();
    set_request(request);
    call(operation);
    uncounted_ += bytes() - before;
  }

  /// If some workers have gone, the rest open a channel of their own. They then repeat the barrier, so that
  /// nobody uses that channel before all have opened it.
  void run_barrier(RequestType type, std::int64_t step) {
    barrier_step_ = step;
    for (;; type = RequestType::barrier) {
      set_request({.type = type, .free_channel = channel_->link().next_channel, .step = step});
      do call("a meeting of the workers");
      while (rpcs_[0].reply.again);
      const std::span<const std::byte> came = rpcs_[0].payload(members_.size());
      const std::size_t count = count_if(came, [](std::byte flag) { return flag == std::byte{1}; });
      if (static_cast<int>(count) == workers_->size()) return;
      std::vector<int> members;
      for (std::size_t i = 0; i < came.size(); ++i) {
        if (came[i] == std::byte{1}) members.push_back(members_[i]);
      }
      // Objects that were built on the old world may still point into its channel.
      former_.push_back(*workers_);
      *workers_ = AnyBackend(workers_->channel().open_among(members, rpcs_[0].reply.free_channel));
    }
  }

  std::unique_ptr<Channel> channel_;
  std::vector<Rpc> rpcs_;
  AnyBackend* workers_;
  std::vector<AnyBackend> former_;
  std::vector<int> members_;  ///< The ranks that the workers have in the whole world.
  Assignment assignment_;
  Seconds silence_;
  std::chrono::steady_clock::time_point answered_ = std::chrono::steady_clock::now();
  std::int64_t barrier_step_ = 0;
  Report last_report_;
  std::int64_t lease_ = 1;
  std::uint64_t received_ = 0, uncounted_ = 0;
  bool exhausted_ = false, left_ = false;
  int exceptions_ = std::uncaught_exceptions();
};

}  // namespace gradwire::detail
