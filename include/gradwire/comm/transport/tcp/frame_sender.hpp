#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <span>

#include "gradwire/comm/transport/tcp/peer_table.hpp"

namespace gradwire::detail {

/// Writes what waits for each peer to its connections: notices first, then relayed data, and then a frame of
/// each flow in turn.
class FrameSender {
 public:
  /// Several connections take turns with so many bytes.
  static constexpr std::size_t stripe = 64 << 10;

  explicit FrameSender(PeerTable& peers) : peers_(&peers) {}
  FrameSender(const FrameSender&) = delete;
  FrameSender& operator=(const FrameSender&) = delete;
  ~FrameSender() = default;

  /// Sends all that the sockets take, and returns whether that was anything.
  bool flush() {
    bool sent = false;
    for (auto& [rank, hop] : *peers_) {
      while (send_frame(hop)) sent = true;
    }
    return sent;
  }

  /// Linux starts a connection slowly again once it has been idle for a retransmission timeout, which is at
  /// least 0.2 s. Every step would then take several round trips more.
  void send_heartbeats(int from) {
    const Clock::time_point now = Clock::now();
    if (now < next_heartbeats_) return;
    next_heartbeats_ = now + std::chrono::milliseconds(10);
    for (auto& [rank, each] : *peers_) {
      for (Connection& connection : each.connections) {
        if (now - connection.last_sent < Seconds(0.15) || now - connection.last_data > Seconds(60)) continue;
        connection.last_sent = now;
        if (!takes_frame(connection) || !connection.stream->socket().has_window_to_lose()) continue;
        const Frame frame{.kind = Frame::Kind::heartbeat, .from = from, .to = rank};
        connection.stream->socket().send_holding_window(
            [&] { connection.stream->write(std::as_bytes(std::span(&frame, 1)), {}); });
      }
    }
  }

 private:
  using Clock = std::chrono::steady_clock;

  static bool takes_frame(const Connection& connection) {
    return connection.stream && connection.stream->flush();
  }

  bool send_frame(Peer& hop) {
    if (hop.notices.size() > 0 && !hop.is_relayed() && takes_frame(hop.connections[0])) {
      hop.notices.pop_to(*hop.connections[0].stream);
      return true;
    }
    for (std::size_t tries = 0; tries < hop.connections.size(); ++tries) {
      const std::size_t number = (hop.next_connection + tries) % hop.connections.size();
      Connection& connection = hop.connections[number];
      if (!takes_frame(connection) || !send_data(hop, *connection.stream)) continue;
      connection.last_data = connection.last_sent = Clock::now();
      hop.next_connection = number + 1;
      return true;
    }
    return false;
  }

  bool send_data(Peer& hop, TcpStream& stream) {
    if (hop.forwarded.size() > 0) {
      hop.forwarded.pop_to(stream);
      return true;
    }
    for (auto turn = hop.sending.begin(); turn != hop.sending.end(); ++turn) {
      Conversation& with = *turn->first;
      Conversation::Flow& flow = with[turn->second];
      const std::span<const std::byte> bytes =
          flow.out.next(hop.connections.size() > 1 ? stripe : TcpStream::longest_body);
      if (bytes.empty()) continue;
      flow.header.offset = flow.out.sent();
      flow.header.length = static_cast<std::uint32_t>(bytes.size());
      stream.write(std::as_bytes(std::span(&flow.header, 1)), bytes);
      flow.out.advance(bytes.size());
      with.moved += bytes.size();
      (*peers_)[flow.header.to].sent += bytes.size();
      std::rotate(turn, turn + 1, hop.sending.end());
      if (flow.out.is_empty()) hop.sending.pop_back();
      return true;
    }
    return false;
  }

  PeerTable* peers_;
  Clock::time_point next_heartbeats_;
};

}  // namespace gradwire::detail
