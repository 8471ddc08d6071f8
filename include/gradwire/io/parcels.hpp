#pragma once

// Moves the contents of files between ranks. It goes in rounds of a few megabytes, in each of which all ranks
// meet, so it takes little memory, no wait is long, and an error on one disk ends it on all ranks.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <span>
#include <vector>

#include "gradwire/io/joint_io.hpp"

namespace gradwire::detail {

/// The bytes that go to one rank, or come from it, piece after piece.
class Parcel {
 public:
  /// Fills or takes over the bytes from an offset of its piece on. Those are whole elements of any type.
  using Move = std::function<void(std::uint64_t, std::span<std::byte>)>;

  void add(std::uint64_t bytes, Move move) {
    if (bytes > 0) pieces_.push_back({bytes, std::move(move)});
    left_ += round_up(bytes, alignment);
  }

  [[nodiscard]] bool empty() const { return left_ == 0; }

  /// Makes room for the next message. `most` is a multiple of 8.
  std::span<std::byte> next_message(std::size_t most) {
    message_.resize(std::min<std::uint64_t>(left_, most));
    left_ -= message_.size();
    return message_;
  }
  [[nodiscard]] std::span<std::byte> message() { return message_; }

  /// Has the pieces fill that message, or take it over.
  void move() {
    for (std::span<std::byte> rest = message_; !rest.empty();) {
      const Piece& piece = pieces_[current_];
      const std::span<std::byte> part = rest.first(std::min<std::uint64_t>(rest.size(), piece.bytes - done_));
      piece.move(done_, part);
      rest = rest.subspan(round_up(part.size(), alignment));
      done_ += part.size();
      if (done_ < piece.bytes) continue;
      done_ = 0;
      ++current_;
    }
  }

 private:
  static constexpr std::size_t alignment = 8;

  struct Piece {
    std::uint64_t bytes;
    Move move;
  };

  std::vector<Piece> pieces_;
  std::size_t current_ = 0;
  std::uint64_t done_ = 0, left_ = 0;
  std::vector<std::byte> message_;
};

inline constexpr std::size_t longest_parcel_message = 4 << 20;

/// By the rank at their other end.
using Parcels = std::map<int, Parcel>;

/// All ranks call this together. An error in taking over the last messages shows at the next `share`.
GRADWIRE_COLD inline void exchange(JointIo& io, Parcels& outgoing, Parcels& incoming) {
  const std::size_t most =
      round_up(longest_parcel_message / ceil_div(static_cast<std::size_t>(io.size()), 16), cache_line);
  const auto message_in = [](Parcels& parcels, int peer) {
    const auto found = parcels.find(peer);
    return found == parcels.end() ? std::span<std::byte>() : found->second.message();
  };
  for (;;) {
    bool any = false;
    for (auto& entry : outgoing) {
      any = !entry.second.next_message(most).empty() || any;
      io.attempt([&] { entry.second.move(); });
    }
    if (!io.share_any(any)) return;
    for (auto& entry : incoming) entry.second.next_message(most);
    io.run([&] {
      io.world().channel().host().all_to_all([&](int to) { return message_in(outgoing, to); },
                                             [&](int from) { return message_in(incoming, from); });
    });
    for (auto& entry : incoming) io.attempt([&] { entry.second.move(); });
  }
}

/// The same for one parcel from `root` to all ranks that have one which is not empty.
GRADWIRE_COLD inline void broadcast(JointIo& io, Parcel& parcel, int root) {
  const bool sends = io.rank() == root;
  if (io.world().swarm()) {  // It has no split.
    const std::vector<Packet> wishes = io.share(Packet(parcel.empty() ? "" : "y"));
    Parcels outgoing, incoming;
    for (int rank = 0; rank < io.size() && sends; ++rank) {
      if (rank != root && !wishes[static_cast<std::size_t>(rank)].exhausted()) outgoing[rank] = parcel;
    }
    if (!sends && !parcel.empty()) incoming[root] = parcel;
    return exchange(io, outgoing, incoming);
  }
  AnyBackend among = io.world().split(parcel.empty() ? 0 : 1, sends ? 0 : 1);
  for (;;) {
    const std::span<std::byte> message = parcel.next_message(longest_parcel_message);
    if (sends) io.attempt([&] { parcel.move(); });
    if (!io.share_any(!message.empty())) return;
    if (message.empty()) continue;
    io.run([&] { among.channel().run("load", [&] { among.channel().host().broadcast(message, 0); }); });
    if (!sends) io.attempt([&] { parcel.move(); });
  }
}

}  // namespace gradwire::detail
