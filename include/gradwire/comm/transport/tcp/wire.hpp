#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "gradwire/comm/network_wire.hpp"
#include "gradwire/comm/transport/tcp/progress.hpp"

namespace gradwire::detail {

/// A channel's messages over TCP. They are sent from the caller's memory and received into it.
class TcpWire final : public NetworkWire {
 public:
  /// `in_mesh` has the number by which the mesh knows each rank of the world.
  GRADWIRE_COLD TcpWire(std::shared_ptr<ProgressEngine> engine, std::uint32_t channel, std::vector<int> peers,
                        std::vector<int> in_mesh, std::size_t window_bytes)
      : engine_(std::move(engine)),
        channel_(channel),
        peers_(std::move(peers)),
        in_mesh_(std::move(in_mesh)),
        window_bytes_(window_bytes),
        conversations_(in_mesh_.size()) {
    use([this](Mesh& mesh) {
      mesh.open(channel_);
      for (const int peer : peers_)
        conversations_[static_cast<std::size_t>(peer)] = mesh.conversation(number_of(peer), channel_);
    });
  }

  TcpWire(const TcpWire&) = delete;
  TcpWire& operator=(const TcpWire&) = delete;
  ~TcpWire() override { withdraw(); }  // NOLINT(bugprone-exception-escape): it spares a forked child

  Ticket enqueue(Lane lane, std::span<const Send> sends, std::span<const Receive> receives) override {
    ++started_;
    use([&, this](Mesh& mesh) {
      for (const Receive& receive : receives) mesh.receive(with(receive.peer), lane, receive.bytes, started_);
      for (const Send& send : sends) mesh.send(with(send.peer), lane, send.bytes, started_);
      mesh.flush();
    });
    return started_;
  }

  bool progress() override {
    return started_ != finished_ && use([this](Mesh& mesh) {
             pump(mesh);
             return first_late(mesh, started_).has_value();
           });
  }

  void finish(Ticket ticket, Deadline& deadline) override try {
    if (ticket <= finished_) return;
    std::optional<int> late = use([&, this](Mesh& mesh) { return first_late(mesh, ticket); });
    for (deadline.renew(); late;) {
      std::optional<std::string> ending;
      const std::uint64_t before = moved_;
      use([&, this](Mesh& mesh) {
        pump(mesh);
        late = first_late(mesh, ticket);
        if (late && mesh.peer(number_of(*late)).ended) ending = news(mesh, *late);
      });
      if (ending) deadline.abandon(*ending);
      if (moved_ != before) deadline.renew();
      if (late && deadline.waited() > Seconds(1e-3)) heed_failure(deadline);
      if (late) engine_->pause(*late, deadline);
    }
    finished_ = ticket;
  } catch (...) {
    withdraw();
    throw;
  }

  bool has_mail(Lane lane, int peer) override {
    return use([&, this](Mesh& /*mesh*/) { return with(peer)[lane].in.has_mail(); });
  }

  /// What it finds counts only in the next call, so that the caller first sees the last mail of a peer.
  void idle(int peer, Deadline& deadline) override {
    if (hopeless_) deadline.abandon(*std::exchange(hopeless_, std::nullopt));
    use([&, this](Mesh& mesh) {
      pump(mesh);
      const auto has_ended = [&, this](int other) { return mesh.peer(number_of(other)).ended; };
      const bool any = peer == Deadline::any_rank;
      hopeless_ = (any ? std::ranges::all_of(peers_, has_ended) : has_ended(peer))
                      ? news(mesh, any ? peers_.front() : peer)
                      : failure();
    });
    if (!hopeless_) deadline.wait_for(peer);
  }

  std::optional<std::string> news_of(int peer) override {
    return use([&, this](Mesh& mesh) {
      pump(mesh);
      return news(mesh, peer);
    });
  }

  void require_open() const override { engine_->require_own_process(); }
  [[nodiscard]] std::size_t window_bytes() const override { return window_bytes_; }
  /// What the system has just written is then still in the cache when it is summed.
  [[nodiscard]] std::size_t longest_chunk() const override { return 256 << 10; }

  GRADWIRE_COLD void add_absent(std::vector<int>& ranks) override {
    use([&, this](Mesh& /*mesh*/) {
      const auto owes = [this](const Conversation::Flow& flow) { return flow.in.owes(started_); };
      std::ranges::copy_if(peers_, std::back_inserter(ranks),
                           [&, this](int peer) { return std::ranges::any_of(with(peer).lanes, owes); });
    });
  }

  /// The last work of a peer that merely left in a hurry gets a moment to arrive.
  void heed_failure(const Deadline& deadline) override {
    if (closed_) return;
    const std::optional<std::string> cause = use([&, this](Mesh& mesh) {
      pump(mesh);
      const auto has_died = [&, this](int peer) {
        return mesh.peer(number_of(peer)).ended && !mesh.peer(number_of(peer)).orderly;
      };
      const auto dead =
          deadline.waited() < Seconds(1) ? peers_.end() : std::ranges::find_if(peers_, has_died);
      return dead != peers_.end() ? news(mesh, *dead) : failure();
    });
    if (cause) deadline.abandon(*cause);
  }

  GRADWIRE_COLD void withdraw() override {
    if (std::exchange(closed_, true) || engine_->in_forked_child()) return;
    engine_->use([this](Mesh& mesh) { mesh.close(channel_); });
  }

  void fail(const std::string& cause) override {
    withdraw();
    if (engine_->in_forked_child()) return;
    engine_->use([&, this](Mesh& mesh) {
      mesh.has_failed = true;
      if (cause.empty() || channel_ < mesh.first_live_channel) return;
      for (const int peer : peers_) {
        Frame frame = mesh.frame_to(number_of(peer), Frame::Kind::failure);
        frame.channel = channel_;
        mesh.notify(frame,
                    std::as_bytes(std::span(cause)).first(std::min(cause.size(), Frame::longest_cause)));
      }
      mesh.flush();
    });
  }

 private:
  template <class Action>
  std::invoke_result_t<Action, Mesh&> use(const Action& action) {
    if (closed_) throw Error("the channel has failed earlier.");
    return engine_->use([&, this](Mesh& mesh) {
      require_live(mesh);
      return action(mesh);
    });
  }

  [[nodiscard]] int number_of(int peer) const { return in_mesh_[static_cast<std::size_t>(peer)]; }

  // These run within `use`.

  void require_live(const Mesh& mesh) const {
    if (channel_ < mesh.first_live_channel) throw PeerFailure("the members of the swarm have changed.");
  }

  void pump(Mesh& mesh) const {
    mesh.pump();
    require_live(mesh);
  }

  Conversation& with(int peer) { return *conversations_[static_cast<std::size_t>(peer)]; }

  /// A peer with a message of that transfer that is not done. One that has ended comes first.
  std::optional<int> first_late(Mesh& mesh, Ticket ticket) {
    std::optional<int> late;
    moved_ = 0;
    for (const int peer : peers_) {
      moved_ += with(peer).moved;
      const auto owes = [&](const Conversation::Flow& flow) {
        return flow.in.owes(ticket) || flow.out.owes(ticket);
      };
      if ((!late || mesh.peer(number_of(peer)).ended) && std::ranges::any_of(with(peer).lanes, owes))
        late = peer;
    }
    return late;
  }

  std::optional<std::string> failure() {
    for (const int peer : peers_) {
      if (!with(peer).failure.empty()) return with(peer).failure;
    }
    return std::nullopt;
  }

  std::optional<std::string> news(Mesh& mesh, int peer) {
    std::optional<std::string> cause = failure();
    if (cause || !mesh.peer(number_of(peer)).ended) return cause;
    if (!mesh.peer(number_of(peer)).fault.empty())
      return text("it hung up on rank ", peer, ": ", mesh.peer(number_of(peer)).fault);
    return text("rank ", peer, " has already ended, or its connection broke.");
  }

  std::shared_ptr<ProgressEngine> engine_;
  std::uint32_t channel_;
  std::vector<int> peers_, in_mesh_;
  std::size_t window_bytes_;
  std::vector<Conversation*> conversations_;  ///< By rank in the world.
  Ticket started_ = 0, finished_ = 0;
  std::uint64_t moved_ = 0;  ///< As of the last `first_late`.
  std::optional<std::string> hopeless_;
  bool closed_ = false;
};

}  // namespace gradwire::detail
