#pragma once

// Ranks joined by TCP. It is made for what ranks agree on beside NCCL, and copies too often for bulk data.

#include <algorithm>
#include <exception>
#include <limits>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "gradwire/comm/batching_wire.hpp"
#include "gradwire/comm/link.hpp"
#include "gradwire/comm/transport/tcp/connection.hpp"
#include "gradwire/comm/transport/tcp/rendezvous.hpp"
#include "gradwire/core/dtype.hpp"

namespace gradwire::detail {

/// What the channels of one rank share.
struct Connections {
  /// A rank that hangs up without this frame has been killed, or has thrown.
  static constexpr int goodbye = std::numeric_limits<int>::min();
  static constexpr int wait_tag = goodbye + 1;

  std::mutex mutex;
  std::vector<Connection> by_rank;
  WaitTable waits;
  int exceptions = std::uncaught_exceptions();
  AfterFork after_fork{[this] { reset_after_fork(mutex); }};

  /// As `Connection::collect`. It also takes in the waits that `peer` has announced.
  bool collect(int peer) {
    Connection& connection = by_rank[static_cast<std::size_t>(peer)];
    const bool data = connection.collect();
    while (connection.waiting(wait_tag).size() >= sizeof(Wait)) {
      Wait wait;
      connection.take(wait_tag, std::as_writable_bytes(std::span(&wait, 1)));
      wait.operation.back() = '\0';
      waits.update(wait);
    }
    return data;
  }

  ~Connections() {
    if (std::uncaught_exceptions() > exceptions) return;
    for (Connection& connection : by_rank) {
      connection.post(goodbye, std::as_bytes(std::span(&goodbye, 1)));
      connection.flush();
    }
  }
};

class TcpWire final : public Wire {
 public:
  TcpWire(std::shared_ptr<Connections> connections, int id, std::vector<int> peers)
      : connections_(std::move(connections)), id_(id), peers_(std::move(peers)) {}

  TcpWire(const TcpWire&) = delete;
  TcpWire& operator=(const TcpWire&) = delete;
  ~TcpWire() override {
    const std::scoped_lock lock(connections_->mutex);
    for (const int peer : peers_) {
      for (int lane = 0; lane < lane_count; ++lane) to(peer).forget(tag(static_cast<Lane>(lane)));
    }
  }

  void transfer(Lane lane, std::span<const Send> sends, std::span<const Receive> receives,
                Deadline& deadline) override {
    sends_.assign(sends.begin(), sends.end());
    receives_.assign(receives.begin(), receives.end());
    for (;;) {
      const bool moved = advance(lane, deadline);
      if (sends_.empty() && receives_.empty()) return;
      moved ? deadline.renew()
            : idle(receives_.empty() ? sends_.front().peer : receives_.front().peer, deadline);
    }
  }

  int probe(Lane lane, std::span<const int> peers, Deadline& deadline) override {
    for (;; deadline.wait_for(Deadline::any_rank)) {
      const std::scoped_lock lock(connections_->mutex);
      for (const int peer : peers) {
        connections_->collect(peer);
        if (!to(peer).waiting(tag(lane)).empty()) return peer;
      }
      heed_news(deadline);
      if (std::ranges::all_of(peers, [&, this](int peer) { return to(peer).ended(); }))
        mourn(peers.front(), deadline);
    }
  }

  GRADWIRE_COLD void add_absent(std::vector<int>& ranks) override {
    for (const Receive& receive : receives_) ranks.push_back(receive.peer);
  }

  /// The last work of a peer that merely left in a hurry gets a moment to arrive.
  void heed_failure(const Deadline& deadline) override {
    const std::scoped_lock lock(connections_->mutex);
    heed_news(deadline);
    if (deadline.waited() < Seconds(1)) return;
    for (const int peer : peers_) {
      if (to(peer).ended() && to(peer).waiting(Connections::goodbye).empty()) mourn(peer, deadline);
    }
  }

  /// A peer that does not take the news now learns of the failure when this rank hangs up.
  void fail(const std::string& cause) override {
    if (cause.empty()) return;
    const std::scoped_lock lock(connections_->mutex);
    for (const int peer : peers_) {
      to(peer).post(news_tag(), std::as_bytes(std::span(cause)));
      to(peer).flush();
    }
  }

 private:
  [[nodiscard]] int tag(Lane lane) const { return id_ * lane_count + static_cast<int>(lane); }
  [[nodiscard]] int news_tag() const { return -1 - id_; }
  Connection& to(int peer) { return connections_->by_rank[static_cast<std::size_t>(peer)]; }

  /// Moves what can move now, drops the messages that are done, and returns whether anything moved.
  bool advance(Lane lane, const Deadline& deadline) {
    const std::scoped_lock lock(connections_->mutex);
    bool moved = false;
    for (Send& send : sends_) {
      if (!to(send.peer).flush() || send.bytes.empty()) continue;
      send.bytes = send.bytes.subspan(to(send.peer).post(tag(lane), send.bytes));
      moved = true;
    }
    std::erase_if(sends_,
                  [&, this](const Send& send) { return to(send.peer).flush() && send.bytes.empty(); });
    for (Receive& receive : receives_) {
      const bool arrived = connections_->collect(receive.peer);
      const std::size_t taken = to(receive.peer).take(tag(lane), receive.bytes);
      receive.bytes = receive.bytes.subspan(taken);
      moved = moved || arrived || taken > 0;
      if (!receive.bytes.empty() && to(receive.peer).ended()) mourn(receive.peer, deadline);
    }
    std::erase_if(receives_, [](const Receive& receive) { return receive.bytes.empty(); });
    if (!moved && !sends_.empty() && to(sends_.front().peer).ended()) mourn(sends_.front().peer, deadline);
    return moved;
  }

  /// Listening to all peers costs a system call for each, so a short wait does without.
  void idle(int peer, Deadline& deadline) {
    if (deadline.waited() > Seconds(1e-3)) heed_failure(deadline);
    deadline.wait_for(peer);
  }

  void heed_news(const Deadline& deadline) {
    for (const int peer : peers_) {
      connections_->collect(peer);
      const std::span<const char> news = elements_in<const char>(to(peer).waiting(news_tag()));
      if (!news.empty()) deadline.abandon({news.data(), news.size()});
    }
  }

  [[noreturn]] void mourn(int peer, const Deadline& deadline) {
    heed_news(deadline);
    deadline.abandon(text("rank ", peer, " has already ended, or its connection broke."));
  }

  std::shared_ptr<Connections> connections_;
  int id_;
  std::vector<int> peers_;
  std::vector<Send> sends_;  ///< What is left of this transfer.
  std::vector<Receive> receives_;
};

class TcpLink final : public Link {
 public:
  GRADWIRE_COLD TcpLink(const MeetingPoint& point, const WaitPolicy& wait_policy) : rank_(point.rank) {
    Mesh mesh = Rendezvous::meet(point, wait_policy);
    hosts_ = std::move(mesh.hosts);
    for (Socket& socket : mesh.sockets) connections_->by_rank.emplace_back(std::move(socket));
  }

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return static_cast<int>(hosts_.size()); }
  [[nodiscard]] int host_of(int rank) const override { return hosts_[static_cast<std::size_t>(rank)]; }

  GRADWIRE_COLD std::unique_ptr<Wire> open(int id, std::span<const int> members,
                                           Deadline& /*deadline*/) override {
    std::vector<int> peers(members.begin(), members.end());
    std::erase(peers, rank_);
    return std::make_unique<BatchingWire>(std::make_unique<TcpWire>(connections_, id, std::move(peers)),
                                          memory_);
  }

  GRADWIRE_COLD void announce(const Wait& wait) override {
    connections_->waits.update(wait);
    for_each_peer([&](int /*peer*/, Connection& connection) {
      connection.post(Connections::wait_tag, std::as_bytes(std::span(&wait, 1)));
    });
  }

  GRADWIRE_COLD std::optional<std::vector<Wait>> announced() override {
    for_each_peer([&](int peer, Connection& /*connection*/) { connections_->collect(peer); });
    return connections_->waits.all();
  }

 private:
  void for_each_peer(FunctionRef<void(int, Connection&)> use) {
    const std::scoped_lock lock(connections_->mutex);
    for (int peer = 0; peer < size(); ++peer) {
      Connection& connection = connections_->by_rank[static_cast<std::size_t>(peer)];
      if (peer == rank_ || connection.ended()) continue;
      use(peer, connection);
      connection.flush();
    }
  }

  int rank_;
  std::vector<int> hosts_;
  HostMemory memory_;
  std::shared_ptr<Connections> connections_ = std::make_shared<Connections>();
};

}  // namespace gradwire::detail
