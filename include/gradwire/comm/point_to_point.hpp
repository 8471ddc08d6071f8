#pragma once

// Messages between two ranks. Each is announced by its type and length, which the receiver checks.

#include <algorithm>
#include <span>
#include <vector>

#include "gradwire/comm/channel.hpp"

namespace gradwire::detail {

inline Call announcement(DType type, std::size_t bytes) { return {"a message", type, bytes / size_of(type)}; }

/// A sender offers long data only to a receiver that has come, as in a collective. Had it given up and freed
/// that memory, a late receiver would otherwise still try to read it.
inline std::size_t go_ahead_bytes(std::size_t data_bytes) { return data_bytes > short_message_bytes ? 1 : 0; }

inline void send_message(Group& group, int to, DType type, std::span<const std::byte> data) {
  const Call announced = announcement(type, data.size());
  group.send(to, std::as_bytes(std::span(&announced, 1)));
  group.transfer(Lane::direct);
  std::byte go{};
  group.receive(to, {&go, go_ahead_bytes(data.size())});
  group.transfer(Lane::go_ahead);
  group.send(to, data);
  group.transfer(Lane::direct);
}

inline void receive_message(Group& group, int from, DType type, std::span<std::byte> data) {
  Call heard;
  group.receive(from, std::as_writable_bytes(std::span(&heard, 1)));
  group.transfer(Lane::direct);
  if (const Call expected = announcement(type, data.size()); heard != expected) {
    throw Mismatch(text("rank ", group.world_rank(from), " sent ", heard.describe(), ", but rank ",
                        group.world_rank(group.rank()), " expected ", expected.describe(), "."));
  }
  const std::byte go{};
  group.send(from, {&go, go_ahead_bytes(data.size())});
  group.transfer(Lane::go_ahead);
  group.receive(from, data);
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
