#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "gradwire/comm/transport/tcp/frame_sender.hpp"
#include "gradwire/comm/transport/tcp/rendezvous.hpp"
#include "gradwire/core/copy.hpp"

namespace gradwire::detail {

/// Looks after a `Mesh` whose peers come and go. It is called from within `pump`.
class MeshWarden {
 public:
  virtual ~MeshWarden() = default;

  virtual void receive(int from, std::span<const std::byte> control) = 0;
  /// Frames to or from that peer may have been lost.
  virtual void note_break(int peer) = 0;
  /// This alone may connect and forget peers. `any_news` says whether a socket has had some.
  virtual void tend(bool any_news) = 0;
};

/// Moves the frames of all channels over one rank's connections. No call waits, and one thread at a time
/// makes them.
class Mesh {
 public:
  bool has_failed = false;   ///< Some channel has.
  bool has_relayed = false;  ///< A frame, since this was last cleared.
  MeshWarden* warden = nullptr;
  /// Channels below this number are of no use any more, and may have lost their peers.
  std::uint32_t first_live_channel = 0;

  /// The ranks of a job, for whom rank 0 relays.
  GRADWIRE_COLD Mesh(Connections made, Seconds timeout)
      : poller_(std::move(made.poller)),
        rank_(made.rank),
        highest_rank_(static_cast<int>(made.streams.size()) - 1),
        relayed_(std::move(made.relayed)),
        allowance_(std::clamp<std::size_t>((64 << 20) / made.streams.size(), 1 << 20, 16 << 20)),
        round_trip_(made.longest_round_trip) {
    for (int rank = 0; rank <= highest_rank_; ++rank) {
      auto& streams = made.streams[static_cast<std::size_t>(rank)];
      for (std::unique_ptr<TcpStream>& stream : streams) {
        stream->socket().keep_alive(timeout);
        // A connection then takes only what it can soon send, and the others get the rest.
        if (streams.size() > 1) stream->socket().limit_unsent(2 * FrameSender::stripe);
        peer(rank).connections.push_back({std::move(stream)});
      }
      if (peer(rank).is_relayed()) peer(rank).via = 0;
    }
    peer(rank_).ended = true;
    for (const auto& [low, high] : relayed_) {
      for (const int rank : {low, high}) {
        peer(rank).forwarded.reserve(3 * most_forwarded);
        for (Connection& connection : peer(rank).connections)
          connection.body.reserve(TcpStream::longest_body);
      }
    }
  }

  /// One without peers yet, for a `warden`. Its ranks are any numbers, each relays for the others, and
  /// channel 0 is always open.
  GRADWIRE_COLD explicit Mesh(int rank)
      : poller_(std::make_unique<Poller>()), rank_(rank), highest_rank_(any_rank), allowance_(8 << 20) {
    open(0);
  }

  /// Whether it can ever have a peer.
  [[nodiscard]] bool has_company() const { return highest_rank_ > 0; }
  [[nodiscard]] Poller& poller() const { return *poller_; }
  WaitTable& waits() { return waits_; }

  Peer& peer(int rank) { return peers_[rank]; }

  /// It takes the place of an earlier connection.
  GRADWIRE_COLD void connect(int rank, std::unique_ptr<TcpStream> stream) {
    disconnect(rank);
    stream->socket().limit_unsent(2 * FrameSender::stripe);  // So a notice does not wait behind much data.
    round_trip_ = std::max(round_trip_, stream->socket().round_trip());
    peer(rank).connections.clear();
    peer(rank).connections.push_back({std::move(stream)});
    has_work_ = true;
  }

  GRADWIRE_COLD void disconnect(int rank) {
    for (Connection& connection : peer(rank).connections) hang_up(rank, connection);
  }

  /// From now on the frames for `rank` go to `via`.
  void route(int rank, int via) { has_work_ |= peers_.route(rank, via); }

  /// No live channel may have it as a peer.
  GRADWIRE_COLD void forget(int rank) {
    disconnect(rank);
    has_work_ = true;
    peers_.erase(rank);
  }

  /// A rank opens its channels in rising order. What has come for one that it has left out is dropped.
  GRADWIRE_COLD void open(std::uint32_t channel) {
    open_.insert(channel);
    for (auto& [rank, each] : peers_)
      std::erase_if(each.channels, [&, this](const auto& entry) {
        return entry.first < channel && !open_.contains(entry.first);
      });
    unused_channel_ = std::max(unused_channel_, channel + 1);
  }

  /// Gives up the channel's messages, and drops all that still comes for it.
  GRADWIRE_COLD void close(std::uint32_t channel) {
    open_.erase(channel);
    for (auto& [rank, each] : peers_)
      std::erase_if(each.sending,
                    [&](const auto& flow) { return flow.first->lanes[0].header.channel == channel; });
    for (auto& [rank, each] : peers_) each.channels.erase(channel);
  }

  /// Null if the channel is closed. It stays where it is until then.
  Conversation* conversation(int rank, std::uint32_t channel) {
    auto& channels = peer(rank).channels;
    if (const auto found = channels.find(channel); found != channels.end()) return &found->second;
    if (channel < unused_channel_ && !open_.contains(channel)) return nullptr;
    if (channel >= unused_channel_ && channels.size() > open_.size() + most_early_channels)
      throw Error(not_a_frame);
    Conversation& made = channels[channel];
    for (int lane = 0; lane < lane_count; ++lane) {
      Frame header = frame_to(rank, Frame::Kind::data);
      header.lane = static_cast<Lane>(lane);
      header.channel = channel;
      made.lanes.push_back({Inbox(allowance_), Outbox(allowance_), header});
      if (peer(rank).connections.size() != 1) made.lanes.back().in.prepare_for_overtaking();
    }
    return &made;
  }

  /// Call `flush` after these two.
  void send(Conversation& with, Lane lane, std::span<const std::byte> bytes, Ticket ticket) {
    if (with[lane].out.is_empty()) peers_.next_hop(with[lane].header.to).sending.emplace_back(&with, lane);
    with[lane].out.add(bytes, ticket);
  }

  void receive(Conversation& with, Lane lane, std::span<std::byte> bytes, Ticket ticket) {
    const std::optional<std::uint64_t> credit = with[lane].in.expect(bytes, ticket);
    if (!credit) return;
    Frame frame = with[lane].header;
    frame.kind = Frame::Kind::credit;
    frame.offset = *credit;
    notify(frame);
  }

  [[nodiscard]] Frame frame_to(int rank, Frame::Kind kind, std::uint64_t offset = 0) const {
    return {.kind = kind, .from = rank_, .to = rank, .offset = offset};
  }

  /// Queues a frame that is not data.
  void notify(Frame frame, std::span<const std::byte> body = {}) {
    has_work_ = true;
    frame.length = static_cast<std::uint32_t>(body.size());
    if (Peer& hop = peers_.next_hop(frame.to); hop.is_connected()) hop.notices.push(frame, body);
  }

  /// Sends and receives all that the sockets take and have.
  void pump() {
    const bool any_news = poller_->collect() || has_work_;
    for (bool again = any_news; again;) {
      flush();
      held_back_ = false;
      for (auto& [rank, each] : peers_) {
        for (Connection& connection : each.connections) receive_on(rank, connection);
      }
      again = flush() && held_back_;
      has_work_ = held_back_;
    }
    if (warden != nullptr) warden->tend(any_news);
    if (round_trip_ > Seconds(2e-3)) sender_.send_heartbeats(rank_);
  }

  /// Sends all that the sockets take, and returns whether that was anything.
  bool flush() { return sender_.flush(); }

  /// A rank that the end of this one would still rob of data or of its relay, if any.
  GRADWIRE_COLD std::optional<int> first_dependent() {
    for (const auto& [rank, each] : peers_) {
      if (!each.ended && !each.said_farewell) return rank;
    }
    for (const auto& [low, high] : relayed_) {
      if (peer(low).is_connected() && peer(high).is_connected()) return low;
    }
    return std::nullopt;
  }

 private:
  static constexpr int any_rank = std::numeric_limits<int>::max();
  static constexpr std::string_view not_a_frame = "it sent something that no rank sends.";
  /// A peer may be so many channels ahead of this rank.
  static constexpr std::size_t most_early_channels = 64;
  /// A relay stops reading for a rank to which it has this much to send.
  static constexpr std::size_t most_forwarded = 2 << 20;

  [[nodiscard]] bool ranks_change() const { return highest_rank_ == any_rank; }

  void receive_on(int rank, Connection& connection) try {
    while (connection.stream && receive_piece(rank, connection)) {
    }
  } catch (const std::exception&) {
    peer(rank).fault = cause_of(std::current_exception());
    for (Connection& each : peer(rank).connections) hang_up(rank, each);
  }

  /// Reads on in a header or a body, and returns whether anything came.
  bool receive_piece(int rank, Connection& connection) {
    const Frame& frame = connection.frame;
    const auto read = [&, this](std::span<std::byte> place) {
      const std::optional<std::size_t> got = connection.stream->read(place);
      if (!got) hang_up(rank, connection);
      if (got.value_or(0) > 0) peer(rank).has_carried = true;
      connection.filled += got.value_or(0);
      return got.value_or(0);
    };
    if (connection.filled < sizeof frame) {
      if (read(std::as_writable_bytes(std::span(&connection.frame, 1)).subspan(connection.filled)) == 0)
        return false;
      if (connection.filled < sizeof frame) return true;
      if (!frame.is_valid(highest_rank_) || !may_carry(rank, frame)) throw Error(not_a_frame);
      peer(frame.from).has_spoken = true;
    } else if (frame.to != rank_ && is_backed_up(peer(frame.to))) {
      held_back_ = peer(rank).has_carried = true;
      return false;
    } else if (!read_body(connection, read)) {
      return false;
    }
    if (connection.filled == sizeof frame + frame.length) {
      connection.filled = 0;
      const std::span<const std::byte> body =
          std::span(connection.body).first(std::min<std::size_t>(frame.length, connection.body.size()));
      frame.to == rank_ ? act_on(frame, body) : forward(frame, body);
    }
    return true;
  }

  bool read_body(Connection& connection, FunctionRef<std::size_t(std::span<std::byte>)> read) {
    const Frame& frame = connection.frame;
    const std::size_t done = connection.filled - sizeof frame;
    Conversation* const with = frame.kind == Frame::Kind::data && frame.to == rank_
                                   ? conversation(frame.from, frame.channel)
                                   : nullptr;
    if (with == nullptr) {
      connection.body.resize(frame.length);
      return read(std::span(connection.body).subspan(done)) > 0;
    }
    Inbox& inbox = (*with)[frame.lane].in;
    const std::span<std::byte> place = inbox.place_for(frame.offset + done, frame.length - done);
    if (place.empty()) throw Error(not_a_frame);
    const std::size_t got = read(place);
    if (got > 0) inbox.note_arrival(frame.offset + done, got);
    with->moved += got;
    return got > 0;
  }

  /// In a job, only rank 0 takes frames for others, or brings frames from others.
  [[nodiscard]] bool may_carry(int rank, const Frame& frame) {
    if (ranks_change()) return frame.from == rank || (frame.to == rank_ && frame.kind != Frame::Kind::lost);
    if (frame.kind == Frame::Kind::control || (frame.kind == Frame::Kind::lost && frame.from != 0))
      return false;
    return frame.from == rank ? frame.to == rank_ || (rank_ == 0 && frame.to != 0)
                              : rank == 0 && frame.to == rank_ && peer(frame.from).is_relayed();
  }

  static bool is_backed_up(const Peer& to) {
    return to.is_connected() && to.forwarded.size() + to.notices.size() > most_forwarded;
  }

  void forward(const Frame& frame, std::span<const std::byte> body) {
    has_relayed = true;
    Peer& to = peer(frame.to);
    if (to.is_connected()) {
      (frame.kind == Frame::Kind::data ? to.forwarded : to.notices).push(frame, body);
    } else if (ranks_change() && (frame.kind == Frame::Kind::data || frame.kind == Frame::Kind::credit)) {
      notify(frame_to(frame.from, Frame::Kind::lost, static_cast<std::uint64_t>(frame.to)));
    }
  }

  void act_on(const Frame& frame, std::span<const std::byte> body) {
    Peer& from = peer(frame.from);
    switch (frame.kind) {
      case Frame::Kind::data: from.received += frame.length; break;
      case Frame::Kind::credit:
        if (Conversation* with = conversation(frame.from, frame.channel))
          (*with)[frame.lane].out.take_credit(frame.offset);
        break;
      case Frame::Kind::failure:
        if (Conversation* with = conversation(frame.from, frame.channel))
          with->failure.assign(reinterpret_cast<const char*>(body.data()), body.size());
        break;
      case Frame::Kind::wait: take_wait(frame.from, body); break;
      case Frame::Kind::goodbye: from.orderly = true; [[fallthrough]];
      case Frame::Kind::abort: from.total = frame.offset; break;
      case Frame::Kind::farewell: from.said_farewell = true; break;
      case Frame::Kind::lost: take_loss(frame.from, static_cast<int>(frame.offset)); break;
      case Frame::Kind::control:
        if (warden != nullptr) warden->receive(frame.from, body);
        break;
      case Frame::Kind::heartbeat: break;
    }
    if (from.ended || from.total != from.received) return;
    from.ended = true;
    notify(frame_to(frame.from, Frame::Kind::farewell));
  }

  GRADWIRE_COLD void take_loss(int relay, int rank) {
    if (!peers_.contains(rank) || peer(rank).via != relay || rank == relay) return;
    if (warden != nullptr) return warden->note_break(rank);
    peer(rank).ended = true;
  }

  /// Waits only word warnings, so one on a channel that this rank cannot know of yet is dropped. That bounds
  /// their number.
  GRADWIRE_COLD void take_wait(int rank, std::span<const std::byte> body) {
    Wait wait;
    copy_into(body, std::as_writable_bytes(std::span(&wait, 1)));
    wait.rank = rank;
    wait.any = body[offsetof(Wait, any)] != std::byte{0};
    wait.operation.back() = '\0';
    if (static_cast<std::uint32_t>(wait.channel) < unused_channel_ + 1024) waits_.update(wait);
  }

  /// What was under way on the connection is lost, so the pair's others are ended too. They first deliver
  /// what the peer has sent.
  GRADWIRE_COLD void hang_up(int rank, Connection& connection) {
    if (!std::exchange(connection.stream, nullptr)) return;
    for (const Connection& other : peer(rank).connections) {
      if (other.stream) other.stream->socket().end_writing();
    }
    if (peer(rank).is_connected()) return;
    if (ranks_change()) return report_break(rank);
    for (auto& [other, each] : peers_) each.ended |= each.via == rank;
    for (const auto& [low, high] : relayed_) {
      // Behind the data that it has relayed.
      const int other = low == rank ? high : low;
      if (low == rank || high == rank)
        peer(other).forwarded.push(frame_to(other, Frame::Kind::lost, static_cast<std::uint64_t>(rank)));
    }
  }

  GRADWIRE_COLD void report_break(int rank) {
    peer(rank).notices = peer(rank).forwarded = {};
    for (auto& [other, each] : peers_) {
      if (each.is_connected()) notify(frame_to(other, Frame::Kind::lost, static_cast<std::uint64_t>(rank)));
      if ((each.via == rank || other == rank) && warden != nullptr) warden->note_break(other);
    }
  }

  std::unique_ptr<Poller> poller_;
  int rank_, highest_rank_;
  PeerTable peers_;
  FrameSender sender_{peers_};
  std::vector<std::pair<int, int>> relayed_;
  std::size_t allowance_;
  Seconds round_trip_{};
  std::set<std::uint32_t> open_;
  std::uint32_t unused_channel_ = 0;
  WaitTable waits_;
  bool has_work_ = true;    ///< Even if no socket has news.
  bool held_back_ = false;  ///< A frame waits for room in a queue of the relay.
};

}  // namespace gradwire::detail
