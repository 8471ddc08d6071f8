#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <map>
#include <span>
#include <utility>
#include <vector>

#include "gradwire/comm/transport/tcp/socket.hpp"

namespace gradwire::detail {

/// Many streams of bytes to one peer, told apart by a tag, in frames over one socket. No call waits.
class Connection {
 public:
  static constexpr std::size_t frame_bytes = 64 << 10;

  explicit Connection(Socket socket) : socket_(std::move(socket)) {}

  /// Takes a frame's worth of `bytes`, and returns how many that is.
  std::size_t post(int tag, std::span<const std::byte> bytes) {
    const Header header{tag, static_cast<std::uint32_t>(std::min(bytes.size(), frame_bytes))};
    append(outbox_, std::as_bytes(std::span(&header, 1)));
    append(outbox_, bytes.first(header.length));
    return header.length;
  }

  /// Whether all that was posted has gone to the system.
  bool flush() {
    if (outbox_.empty()) return true;
    const std::optional<std::size_t> sent = socket_.write(outbox_);
    drop(outbox_, sent.value_or(0));
    return outbox_.empty();
  }

  /// Sorts what has arrived by tag, and returns whether there was data. Frames with negative tags are news
  /// about the job, which is no progress for a transfer.
  bool collect() {
    if (ended_) return false;
    if (arrived_.empty()) arrived_.resize(sizeof(Header) + frame_bytes);
    const std::optional<std::size_t> got = socket_.read(std::span(arrived_).subspan(filled_));
    ended_ = !got;
    bool data = false;
    std::span<const std::byte> rest = std::span(arrived_).first(filled_ + got.value_or(0));
    for (Header header{}; rest.size() >= sizeof header; rest = rest.subspan(sizeof header + header.length)) {
      std::memcpy(&header, rest.data(), sizeof header);
      if (header.length > frame_bytes) throw Error("a rank sent something that is not a frame.");
      if (rest.size() < sizeof header + header.length) break;
      append(inboxes_[header.tag], rest.subspan(sizeof header, header.length));
      data = data || header.tag >= 0;
    }
    std::memmove(arrived_.data(), rest.data(), rest.size());
    filled_ = rest.size();
    return data;
  }

  [[nodiscard]] std::span<const std::byte> waiting(int tag) const {
    const auto found = inboxes_.find(tag);
    return found == inboxes_.end() ? std::span<const std::byte>() : found->second;
  }

  /// Fills as much of `bytes` as has arrived, and returns how many that is.
  std::size_t take(int tag, std::span<std::byte> bytes) {
    const std::size_t count = std::min(bytes.size(), waiting(tag).size());
    if (count == 0) return 0;
    std::memcpy(bytes.data(), waiting(tag).data(), count);
    drop(inboxes_[tag], count);
    return count;
  }

  void forget(int tag) { inboxes_.erase(tag); }

  /// The peer has closed its end, and all that it sent has been collected.
  [[nodiscard]] bool ended() const { return ended_; }

 private:
  using Bytes = std::vector<std::byte>;

  struct Header {
    std::int32_t tag;
    std::uint32_t length;
  };

  /// How much waits at once depends on timing. With room for a frame, short messages never make a box grow.
  static void append(Bytes& to, std::span<const std::byte> bytes) {
    to.reserve(sizeof(Header) + frame_bytes);
    to.insert(to.end(), bytes.begin(), bytes.end());
  }
  static void drop(Bytes& from, std::size_t count) {
    from.erase(from.begin(), from.begin() + static_cast<std::ptrdiff_t>(count));
  }

  Socket socket_;
  Bytes outbox_;
  Bytes arrived_;
  std::size_t filled_ = 0;
  std::map<int, Bytes> inboxes_;
  bool ended_ = false;
};

}  // namespace gradwire::detail
