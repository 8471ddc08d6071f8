#pragma once

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <exception>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <thread>
#include <vector>

#include "gradwire/comm/channel.hpp"
#include "gradwire/strategy/server/referee.hpp"

namespace gradwire::detail {

/// Carries requests to one server and its replies back. Each worker has a channel and a thread of its own
/// here, so one that is slow or dead holds up no other. Server 0 puts the events in order, keeps the time,
/// and tells the other servers.
class Switchboard {
 public:
  using Handle = FunctionRef<std::span<const int>(const ServerEvent&)>;

  /// A line's ranks are the servers and then its worker.
  GRADWIRE_COLD Switchboard(Channel& servers, std::span<const std::unique_ptr<Channel>> lines,
                            std::span<Box> boxes, const Referee& referee, Seconds silence)
      : servers_(&servers),
        referee_(&referee),
        silence_(silence),
        workers_(lines.size()),
        clock_(std::min(silence, servers.wait_policy().timeout)) {
    events_.reserve(3 * lines.size());
    for (std::size_t i = 0; i < lines.size(); ++i) {
      workers_[i].line = lines[i].get();
      workers_[i].box = &boxes[i];
      lines[i]->lift_deadline();
    }
  }

  /// Until all workers have left or are lost.
  void serve(Handle handle) {
    try {
      servers_->run("serve", [&] {
        for (int worker = 0; worker < std::ssize(workers_); ++worker)
          at(worker).thread = std::thread([this, worker] { attend(worker); });
        while (!referee_->over()) pass_on(handle);
      });
    } catch (...) {
      hang_up(cause_of(std::current_exception()));
      throw;
    }
    hang_up("it has stopped serving.");
  }

 private:
  using Clock = std::chrono::steady_clock;

  struct Worker {
    Channel* line = nullptr;
    Box* box = nullptr;
    std::thread thread;
    Seconds heard{};  ///< Or answered.
    // These are guarded by the mutex.
    std::condition_variable changed;
    bool answered = false, cut_off = false;
    std::string fate;  ///< Why it is lost.
  };

  Worker& at(int worker) { return workers_[static_cast<std::size_t>(worker)]; }
  [[nodiscard]] bool leads() const { return servers_->rank() == 0; }
  [[nodiscard]] int rank_of(int worker) { return at(worker).line->group().world_rank(servers_->size()); }

  // The server's own thread.

  void pass_on(Handle handle) {
    ServerEvent event = leads() ? next_event() : ServerEvent();
    servers_->host().broadcast(std::as_writable_bytes(std::span(&event, 1)), 0);
    std::unique_lock lock(mutex_);  // From here on, what the worker's thread has put into its box is seen.
    const std::string fate = event.kind == ServerEvent::loss ? at(event.worker).fate : "";
    lock.unlock();

    const bool news = event.kind == ServerEvent::loss && referee_->present(event.worker);
    if (!referee_->awaits_workers()) awaited_since_ = clock_.now();
    const std::span<const int> answered = handle(event);
    if (news) lose(event.worker, fate.empty() ? text("rank ", rank_of(event.worker), " was lost.") : fate);
    const Seconds now = clock_.now();
    if (event.kind != ServerEvent::tick) last_heard_ = at(event.worker).heard = now;
    for (const int worker : answered) {
      at(worker).heard = now;
      change(at(worker), &Worker::answered);
    }
  }

  ServerEvent next_event() {
    std::unique_lock lock(mutex_);
    // It sleeps in short spells, so that the clock can tell a quiet job from one that was stopped.
    while (events_.empty() && Clock::now() < next_tick_) {
      posted_.wait_for(lock, std::min<Seconds>(clock_.longest_sleep(), next_tick_ - Clock::now()));
      clock_.now();
    }
    if (Clock::now() >= next_tick_) {
      next_tick_ = Clock::now() + std::chrono::ceil<Clock::duration>(std::min(silence_ / 8, Seconds(60)));
      if (events_.empty()) require_some_sign_of_life();
      dismiss_silent();
      return {ServerEvent::tick};
    }
    const ServerEvent event = events_.front();
    events_.erase(events_.begin());
    return event;
  }

  void require_some_sign_of_life() {
    const WaitPolicy& policy = servers_->wait_policy();
    for (int worker = 0; worker < std::ssize(workers_) && clock_.now() - last_heard_ >= policy.timeout;
         ++worker) {
      if (referee_->working(worker))
        Deadline(policy, servers_->link().rank(), "serve").expire(rank_of(worker));
    }
  }

  void dismiss_silent() {
    for (int worker = 0; worker < std::ssize(workers_) && referee_->awaits_workers(); ++worker) {
      const bool silent = clock_.now() - std::max(awaited_since_, at(worker).heard) >= silence_;
      if (!silent || !referee_->working(worker) ||
          std::ranges::count(events_, worker, &ServerEvent::worker) > 0)
        continue;
      at(worker).fate = text("rank ", rank_of(worker), " was dismissed, since others had waited ",
                             silence_.count(), " s for it. If it is only slow, raise the option silence.");
      events_.push_back({ServerEvent::loss, worker});
    }
  }

  void lose(int worker, const std::string& fate) {
    cut_off(at(worker), fate);
    if (referee_->beyond_repair()) throw PeerFailure(text("too few workers are left: ", fate));
    if (leads())
      servers_->warn(text("the other workers carry on without rank ", rank_of(worker), ": ", fate));
  }

  void cut_off(Worker& worker, const std::string& reason) {
    worker.line->cancel(reason);
    change(worker, &Worker::cut_off);
  }

  void change(Worker& worker, bool Worker::*flag) {
    const std::scoped_lock lock(mutex_);
    worker.*flag = true;
    worker.changed.notify_one();
  }

  void hang_up(const std::string& reason) {
    for (Worker& worker : workers_) cut_off(worker, reason);
    for (Worker& worker : workers_) {
      if (worker.thread.joinable()) worker.thread.join();
    }
  }

  // A worker's thread.

  void attend(int worker) try {
    at(worker).line->run("serve", [&] {
      while (take_request(worker)) send_reply(at(worker));
    });
  } catch (...) {
    const std::scoped_lock lock(mutex_);
    if (at(worker).fate.empty()) at(worker).fate = cause_of(std::current_exception());
    if (leads()) events_.push_back({ServerEvent::loss, worker});
    posted_.notify_one();
  }

  /// Returns whether it needs a reply. Server 0 makes it an event once every server has its part.
  bool take_request(int worker) {
    Group& line = at(worker).line->host().group();
    Box& box = *at(worker).box;
    const int sender = servers_->size();
    line.receive(sender, std::as_writable_bytes(std::span(&box.request, 1)));
    line.transfer();
    line.receive(sender, box.payload(box.request.bytes));
    line.transfer();
    const bool stays = box.request.ask != Ask::leave;

    std::byte receipt{};
    for (int server = 1; server < sender && leads(); ++server) {
      line.receive(server, {&receipt, 1});
      line.transfer();
    }
    std::unique_lock lock(mutex_);
    if (leads()) events_.push_back({ServerEvent::request, worker});
    posted_.notify_one();
    lock.unlock();
    if (!leads()) line.send(0, {&receipt, 1});
    line.transfer();
    return stays;
  }

  void send_reply(Worker& worker) {
    std::unique_lock lock(mutex_);
    worker.changed.wait(lock, [&] { return worker.answered || worker.cut_off; });
    worker.answered = false;
    lock.unlock();
    worker.line->heed_cancellation();
    Group& line = worker.line->host().group();
    line.send(servers_->size(), std::as_bytes(std::span(&worker.box->reply, 1)));
    line.transfer();
    line.send(servers_->size(), worker.box->payload(worker.box->reply.bytes));
    line.transfer();
  }

  Channel* servers_;
  const Referee* referee_;
  Seconds silence_;
  std::vector<Worker> workers_;
  RunningClock clock_;  ///< For the server's own thread, and for all times in `Seconds`.
  Seconds last_heard_{}, awaited_since_{};
  Clock::time_point next_tick_ = Clock::now();
  std::mutex mutex_;
  std::condition_variable posted_;
  std::vector<ServerEvent> events_;  ///< At most a request and two losses for each worker.
};

}  // namespace gradwire::detail
