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
#include "gradwire/core/algorithms.hpp"
#include "gradwire/core/copy.hpp"
#include "gradwire/strategy/server/push_scheduler.hpp"

namespace gradwire::detail {

/// Carries requests to one server and its replies back. Each worker has a channel and a thread of its own
/// here, so a slow or dead worker holds up no other. Server 0 orders the events, keeps the time, and
/// broadcasts each event to the other servers.
///
/// `Pushes` is `PushScheduler`. As a template, this is compiled only by programs that serve.
template <class Pushes>
class Dispatcher {
 public:
  using Handle = FunctionRef<std::span<const int>(const ServerEvent&)>;

  /// The ranks of each connection are the servers and then one worker.
  GRADWIRE_COLD Dispatcher(Channel& servers, std::span<const std::unique_ptr<Channel>> connections,
                           std::span<Rpc> rpcs, const Pushes& scheduler, Seconds silence)
      : servers_(&servers),
        scheduler_(&scheduler),
        silence_(silence),
        workers_(connections.size()),
        clock_(std::min(silence, servers.wait_policy().timeout)) {
    events_.reserve(3 * connections.size());
    for (std::size_t i = 0; i < connections.size(); ++i) {
      workers_[i].connection = connections[i].get();
      workers_[i].rpc = &rpcs[i];
      connections[i]->lift_deadline();
    }
  }

  /// Returns when all workers have left or are lost.
  void serve(Handle handle) {
    try {
      servers_->run("serve", [&, this] {
        for (int worker = 0; worker < std::ssize(workers_); ++worker)
          at(worker).thread = std::thread([this, worker] { serve_worker(worker); });
        while (!scheduler_->over()) dispatch_next(handle);
      });
    } catch (...) {
      disconnect_all(cause_of(std::current_exception()));
      throw;
    }
    disconnect_all("it has stopped serving.");
  }

 private:
  using Clock = std::chrono::steady_clock;

  struct Worker {
    Channel* connection = nullptr;
    Rpc* rpc = nullptr;
    std::thread thread;
    Seconds heard{};  ///< When the server last heard from this worker or answered it.
    // The mutex guards the fields below.
    std::condition_variable changed;
    bool answered = false, disconnected = false;
    std::string loss_reason;
  };

  Worker& at(int worker) { return workers_[static_cast<std::size_t>(worker)]; }
  [[nodiscard]] bool is_leader() const { return servers_->rank() == 0; }
  [[nodiscard]] int rank_of(int worker) {
    return at(worker).connection->group().world_rank(servers_->size());
  }

  // These functions run on the server's own thread.

  void dispatch_next(Handle handle) {
    ServerEvent event = is_leader() ? next_event() : ServerEvent();
    servers_->host().broadcast(object_bytes(event), 0);
    // The lock makes what the worker's thread has written to its `Rpc` visible here.
    std::unique_lock lock(mutex_);
    const std::string loss_reason = event.kind == ServerEvent::loss ? at(event.worker).loss_reason : "";
    lock.unlock();

    const bool newly_lost = event.kind == ServerEvent::loss && scheduler_->present(event.worker);
    if (!scheduler_->awaits_workers()) awaited_since_ = clock_.now();
    const std::span<const int> answered = handle(event);
    if (newly_lost)
      lose(event.worker,
           loss_reason.empty() ? text("rank ", rank_of(event.worker), " was lost.") : loss_reason);
    const Seconds now = clock_.now();
    if (event.kind != ServerEvent::tick) last_heard_ = at(event.worker).heard = now;
    for (const int worker : answered) {
      at(worker).heard = now;
      change(at(worker), &Worker::answered);
    }
  }

  ServerEvent next_event() {
    std::unique_lock lock(mutex_);
    // The thread sleeps in short spells, so that the clock can tell a quiet job from a suspended one.
    while (events_.empty() && Clock::now() < next_tick_) {
      posted_.wait_for(lock, std::min<Seconds>(clock_.longest_sleep(), next_tick_ - Clock::now()));
      clock_.now();
    }
    if (Clock::now() >= next_tick_) {
      next_tick_ = Clock::now() + std::chrono::ceil<Clock::duration>(std::min(silence_ / 8, Seconds(60)));
      if (events_.empty()) require_recent_request();
      dismiss_silent();
      return {ServerEvent::tick};
    }
    const ServerEvent event = events_.front();
    events_.erase(events_.begin());
    return event;
  }

  void require_recent_request() {
    const WaitPolicy& policy = servers_->wait_policy();
    for (int worker = 0; worker < std::ssize(workers_) && clock_.now() - last_heard_ >= policy.timeout;
         ++worker) {
      if (scheduler_->working(worker))
        Deadline(policy, servers_->link().rank(), "serve").expire(rank_of(worker));
    }
  }

  void dismiss_silent() {
    for (int worker = 0; worker < std::ssize(workers_) && scheduler_->awaits_workers(); ++worker) {
      const bool silent = clock_.now() - std::max(awaited_since_, at(worker).heard) >= silence_;
      if (!silent || !scheduler_->working(worker) ||
          any_of(events_, [&](const ServerEvent& each) { return each.worker == worker; }))
        continue;
      at(worker).loss_reason =
          text("rank ", rank_of(worker), " was dismissed, since others had waited ", silence_.count(),
               " s for it. If it is only slow, raise the option silence.");
      events_.push_back({ServerEvent::loss, worker});
    }
  }

  void lose(int worker, const std::string& loss_reason) {
    disconnect(at(worker), loss_reason);
    if (scheduler_->too_many_lost()) throw PeerFailure(text("too few workers are left: ", loss_reason));
    if (is_leader())
      servers_->warn(text("the other workers carry on without rank ", rank_of(worker), ": ", loss_reason));
  }

  void disconnect(Worker& worker, const std::string& reason) {
    worker.connection->cancel(reason);
    change(worker, &Worker::disconnected);
  }

  void change(Worker& worker, bool Worker::*flag) {
    const std::scoped_lock lock(mutex_);
    worker.*flag = true;
    worker.changed.notify_one();
  }

  void disconnect_all(const std::string& reason) {
    for (Worker& worker : workers_) disconnect(worker, reason);
    for (Worker& worker : workers_) {
      if (worker.thread.joinable()) worker.thread.join();
    }
  }

  // These functions run on the thread of one worker.

  void serve_worker(int worker) try {
    at(worker).connection->run("serve", [&, this] {
      while (take_request(worker)) send_reply(at(worker));
    });
  } catch (...) {
    const std::scoped_lock lock(mutex_);
    if (at(worker).loss_reason.empty()) at(worker).loss_reason = cause_of(std::current_exception());
    if (is_leader()) events_.push_back({ServerEvent::loss, worker});
    posted_.notify_one();
  }

  /// Receives a request, and returns whether it needs a reply. Server 0 posts it as an event once every
  /// server has confirmed that it has its part.
  bool take_request(int worker) {
    Group& connection = at(worker).connection->host().group();
    Rpc& rpc = *at(worker).rpc;
    const int sender = servers_->size();
    receive_rpcs(connection, sender, {&rpc, 1}, &Rpc::request);
    const bool stays = rpc.request.type != RequestType::leave;

    std::byte receipt{};
    for (int server = 1; server < sender && is_leader(); ++server) {
      connection.receive(server, {&receipt, 1});
      connection.transfer();
    }
    std::unique_lock lock(mutex_);
    if (is_leader()) events_.push_back({ServerEvent::request, worker});
    posted_.notify_one();
    lock.unlock();
    if (!is_leader()) connection.send(0, {&receipt, 1});
    connection.transfer();
    return stays;
  }

  void send_reply(Worker& worker) {
    std::unique_lock lock(mutex_);
    worker.changed.wait(lock, [&] { return worker.answered || worker.disconnected; });
    worker.answered = false;
    lock.unlock();
    worker.connection->heed_cancellation();
    send_rpcs(worker.connection->host().group(), servers_->size(), {worker.rpc, 1}, &Rpc::reply);
  }

  Channel* servers_;
  const Pushes* scheduler_;
  Seconds silence_;
  std::vector<Worker> workers_;
  RunningClock clock_;  ///< Gives all times in `Seconds`. Only the server's own thread reads it.
  Seconds last_heard_{}, awaited_since_{};
  Clock::time_point next_tick_ = Clock::now();
  std::mutex mutex_;
  std::condition_variable posted_;
  std::vector<ServerEvent> events_;  ///< Holds at most one request and two losses for each worker.
};

}  // namespace gradwire::detail
