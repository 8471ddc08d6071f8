#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "gradwire/comm/channel.hpp"
#include "gradwire/compress/sparse.hpp"

namespace gradwire::detail {

/// An exact mean of arrays that are partly zero: each rank sums one part, and then sends that to all. Every
/// message lists the values other than zero, or is the plain part if that is no longer. So it never sends
/// more than a dense exchange, but for the lengths of its messages.
template <Device D>
class OwnerSum {
 public:
  OwnerSum(std::size_t length, int ranks)
      : parts_{length, ranks, cache_line / sizeof(float)}, lengths_(2 * static_cast<std::size_t>(ranks)) {}

  /// Of all parts of an array of `length` with `kept` values other than zero.
  static std::size_t bytes(std::size_t kept, std::size_t length) {
    return sizeof(float) * std::min(length, kept + IndexCode(kept, length).words());
  }

  [[nodiscard]] std::size_t room_bytes() const { return lengths_.size() * stride(); }

  /// Takes this rank's `values` into the room.
  void start(Channel& channel, D& device, std::span<const float> values, std::span<std::byte> room) {
    room_ = room;
    stage_ = 0;
    for (int rank = 0; rank < channel.size(); ++rank)
      encode(device, parts_[rank].of(values), rank == channel.rank() ? inbox : outbox, rank);
  }

  /// A part of `task`. It returns whether it is done, and has then left the mean in `values`.
  bool advance(Task& task, Channel& channel, D& device, std::span<float> values) {
    const auto outgoing = [&, this](int rank) { return message(outbox, rank); };
    const auto incoming = [&, this](int rank) { return message(inbox, rank); };
    const auto sent_length = [&, this](int rank) { return std::as_bytes(length(outbox, rank)); };
    const auto received_length = [&, this](int rank) { return std::as_writable_bytes(length(inbox, rank)); };
    for (; stage_ < 4; ++stage_) {
      if (stage_ == 0 && !channel.host().all_to_all(task, sent_length, received_length)) return false;
      if (stage_ == 1 && !channel.device().all_to_all(task, outgoing, incoming)) return false;
      if (stage_ == 2 && !task.resumed()) sum(channel, device, parts_[channel.rank()].of(values));
      if (stage_ == 2 && !channel.host().all_gather(task, received_length)) return false;
      if (stage_ == 3 && !channel.device().all_gather(task, incoming)) return false;
    }
    device.zero(std::as_writable_bytes(values));
    for (int rank = 0; rank < channel.size(); ++rank)
      decode_add(device, incoming(rank), 1, parts_[rank].of(values));
    return true;
  }

 private:
  static constexpr Chain<Threshold, Dense> nonzeros{{0}, {}};
  static constexpr int outbox = 0, inbox = 1;

  [[nodiscard]] std::size_t stride() const {
    return round_up(nonzeros.max_bytes(parts_.longest()), cache_line);
  }
  [[nodiscard]] std::size_t place(int box, int rank) const {
    return static_cast<std::size_t>(box) * lengths_.size() / 2 + static_cast<std::size_t>(rank);
  }
  std::span<std::uint64_t> length(int box, int rank) {
    return std::span(lengths_).subspan(place(box, rank), 1);
  }
  std::span<std::byte> message(int box, int rank) {
    return room_.subspan(place(box, rank) * stride(), length(box, rank)[0]);
  }

  void sum(Channel& channel, D& device, std::span<float> own) {
    device.zero(std::as_writable_bytes(own));
    for (int rank = 0; rank < channel.size(); ++rank)
      decode_add(device, message(inbox, rank), 1 / static_cast<float>(channel.size()), own);
    encode(device, own, inbox, channel.rank());
  }

  /// A message's length tells its form.
  void encode(D& device, std::span<const float> part, int box, int rank) {
    const std::span<std::byte> to = room_.subspan(place(box, rank) * stride(), stride());
    const std::size_t listed = part.empty() ? 0 : nonzeros.encode(device, part, to, 0);
    length(box, rank)[0] = listed < part.size_bytes() ? listed : Dense::encode(device, part, to, 0);
  }

  static void decode_add(D& device, std::span<const std::byte> message, float factor, std::span<float> sums) {
    message.size() == sums.size_bytes() ? Dense::decode_add(device, message, factor, sums)
                                        : nonzeros.decode_add(device, message, factor, sums);
  }

  Partition parts_;
  std::vector<std::uint64_t>
      lengths_;  ///< Of the messages in both boxes, each of which has a place for each rank.
  std::span<std::byte> room_;
  int stage_ = 0;
};

}  // namespace gradwire::detail
