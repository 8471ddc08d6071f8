#pragma once

#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "gradwire/comm/transport/tcp/flow.hpp"
#include "gradwire/comm/transport/tcp/frame.hpp"
#include "gradwire/core/copy.hpp"

namespace gradwire::detail {

/// Whole frames that wait for a connection.
class FrameQueue {
 public:
  FrameQueue() { reserve(4 << 10); }

  /// How much waits at once depends on timing, which should not make a step allocate.
  void reserve(std::size_t bytes) { bytes_.reserve(bytes); }

  void push(const Frame& frame, std::span<const std::byte> body = {}) {
    for (const std::span<const std::byte> part :
         {std::span<const std::byte>(std::as_bytes(std::span(&frame, 1))), body})
      bytes_.insert(bytes_.end(), part.begin(), part.end());
  }

  /// Writes the oldest.
  void pop_to(TcpStream& stream) {
    const std::span<const std::byte> rest = std::span(bytes_).subspan(taken_);
    Frame frame;
    copy_into(rest.first(sizeof frame), std::as_writable_bytes(std::span(&frame, 1)));
    stream.write(rest.first(sizeof frame), rest.subspan(sizeof frame, frame.length));
    taken_ += sizeof frame + frame.length;
    if (taken_ >= size())
      bytes_.erase(bytes_.begin(), bytes_.begin() + static_cast<std::ptrdiff_t>(std::exchange(taken_, 0)));
  }

  [[nodiscard]] std::size_t size() const { return bytes_.size() - taken_; }

 private:
  std::vector<std::byte> bytes_;
  std::size_t taken_ = 0;
};

/// One of a pair's connections, and the frame that is coming in on it.
struct Connection {
  std::unique_ptr<TcpStream> stream;  ///< Null once it has ended.
  Frame frame{};
  std::size_t filled = 0;         ///< Of the header and then the body.
  std::vector<std::byte> body{};  ///< Unless that goes to an `Inbox`.
  std::chrono::steady_clock::time_point last_data{}, last_sent{};
};

/// One channel's traffic with one peer.
struct Conversation {
  struct Flow {
    Inbox in;
    Outbox out;
    Frame header;  ///< Of its data, but for the offset and the length.
  };

  std::vector<Flow> lanes;
  std::string failure{};    ///< Why the channel has failed, if the peer has said so.
  std::uint64_t moved = 0;  ///< Bytes in both directions.

  Flow& operator[](Lane lane) { return lanes[static_cast<std::size_t>(lane)]; }
};

/// All that a rank knows of another.
struct Peer {
  int via = 0;  ///< The rank whose connections carry its frames: itself, or a relay.

  // These serve the peer itself, and those who are reached through it.
  std::vector<Connection> connections;
  std::size_t next_connection = 0;
  FrameQueue notices;    ///< They keep their order, on the first connection.
  FrameQueue forwarded;  ///< Data that this rank relays.
  std::vector<std::pair<Conversation*, Lane>>
      sending;  ///< The flows with data for these connections, in turn.

  std::map<std::uint32_t, Conversation> channels;
  std::uint64_t sent = 0, received = 0;  ///< Bytes of data.
  std::optional<std::uint64_t> total;    ///< What it has sent in all, once it has said goodbye.
  bool orderly = false;                  ///< That was no abort.
  bool ended = false;                    ///< Nothing more will come from it.
  bool said_farewell = false;
  std::string fault;  ///< Why this rank has hung up on it.

  // The mesh only sets these. Data is a sign of life too, so it cannot starve a heartbeat.
  bool has_spoken = false;   ///< Some of its bytes have come, by any way.
  bool has_carried = false;  ///< Its connections have brought something.

  [[nodiscard]] bool is_relayed() const { return connections.empty(); }
  [[nodiscard]] bool is_connected() const {
    return std::ranges::any_of(connections, [](const Connection& each) { return each.stream != nullptr; });
  }
};

}  // namespace gradwire::detail
