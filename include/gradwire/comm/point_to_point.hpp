#pragma once

// Messages between two ranks. Each is announced by its type and length, which the receiver checks.

#include <algorithm>
#include <span>
#include <vector>

#include "gradwire/comm/channel.hpp"
#include "gradwire/core/copy.hpp"

namespace gradwire::detail {

/// What both sides know about a message.
struct Message {
  Call call;
  Group& group;  ///< That moves its data.
  /// A sender offers long data only to a receiver that has come, as in a collective. Had it given up and
  /// freed that memory, a late receiver would otherwise still try to read it. Data on a GPU always waits,
  /// because a stream runs in order, and nothing there could overtake it.
  std::size_t go_ahead_bytes;

  static Message of(Channel& channel, DType type, std::span<const std::byte> data) {
    const bool on_gpu = channel.on_gpu(data);
    return {Call("a message", type, data.size() / size_of(type)).on_gpu(on_gpu),
            (on_gpu ? channel.device() : channel.host()).group(),
            on_gpu || data.size() > short_message_bytes ? 1U : 0U};
  }
};

inline void send_message(Channel& channel, int to, DType type, std::span<const std::byte> data) {
  const Message message = Message::of(channel, type, data);
  Group& group = channel.host().group();
  group.send(to, object_bytes(message.call));
  group.transfer(Lane::direct);
  std::byte go{};
  group.receive(to, {&go, message.go_ahead_bytes});
  group.transfer(Lane::go_ahead);
  message.group.send(to, data);
  message.group.transfer(Lane::direct);
}

inline void receive_message(Channel& channel, int from, DType type, std::span<std::byte> data) {
  const Message message = Message::of(channel, type, data);
  Group& group = channel.host().group();
  Call heard;
  group.receive(from, object_bytes(heard));
  group.transfer(Lane::direct);
  if (heard != message.call) {
    throw Mismatch(text("rank ", group.world_rank(from), " sent ", heard.describe(), ", but rank ",
                        group.world_rank(group.rank()), " expected ", message.call.describe(), "."));
  }
  const std::byte go{};
  group.send(from, {&go, message.go_ahead_bytes});
  group.transfer(Lane::go_ahead);
  message.group.receive(from, data);
  message.group.transfer(Lane::direct);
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
