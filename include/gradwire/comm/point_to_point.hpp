#pragma once

// Messages between two ranks. Each is announced by its type and length, which the receiver checks.

#include <algorithm>
#include <array>
#include <optional>
#include <span>
#include <vector>

#include "gradwire/comm/channel.hpp"

namespace gradwire::detail {

template <class Byte>
struct Message {
  int peer = 0;
  DType type = DType::u8;
  std::span<Byte> bytes;

  [[nodiscard]] Call announcement() const { return {"a message", type, bytes.size() / size_of(type)}; }
};

/// Sends and receives together; either may be missing. Part of an operation of `group`'s channel.
inline void send_and_receive(Group& group, const std::optional<Message<const std::byte>>& out,
                             const std::optional<Message<std::byte>>& in) {
  const Call announced = out ? out->announcement() : Call();
  Call heard;
  if (out) group.send(out->peer, std::as_bytes(std::span(&announced, 1)));
  if (in) group.receive(in->peer, std::as_writable_bytes(std::span(&heard, 1)));
  group.transfer(Lane::direct);
  if (in && heard != in->announcement()) {
    throw Mismatch(text("rank ", group.world_rank(in->peer), " sent ", heard.describe(), ", but rank ",
                        group.world_rank(group.rank()), " expected ", in->announcement().describe(), "."));
  }
  // A sender offers its memory only to a receiver that has come, as in a collective. Had it given up and
  // freed that memory, a late receiver would otherwise still try to read it.
  std::array<std::byte, 2> go{};
  if (in && in->bytes.size() > short_message_bytes) group.send(in->peer, std::span(go).first(1));
  if (out && out->bytes.size() > short_message_bytes) group.receive(out->peer, std::span(go).last(1));
  group.transfer(Lane::go_ahead);

  if (out) group.send(out->peer, out->bytes);
  if (in) group.receive(in->peer, in->bytes);
  group.transfer(Lane::direct);
}

/// Finds a rank that has sent a message. The search starts after the last one found, so none is starved.
class SenderFinder {
 public:
  int find(Group& group) {
    if (order_.empty()) {
      for (int distance = 1; distance < group.size(); ++distance)
        order_.push_back(group.world_rank(group.after(distance)));
    }
    const int sender = group.wire().probe(Lane::direct, order_, group.deadline());
    std::rotate(order_.begin(), std::find(order_.begin(), order_.end(), sender) + 1, order_.end());
    return group.rank_of(sender);
  }

 private:
  std::vector<int> order_;
};

}  // namespace gradwire::detail
