#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "gradwire/compress/sparse.hpp"
#include "gradwire/step/exchange.hpp"

namespace gradwire::detail {

/// An exact mean of arrays that are partly zero: each rank sums one part, and then sends that to all. Every
/// message lists the values other than zero, or is the plain part if that is no longer. So it never sends
/// more than a dense exchange, but for the lengths of its messages.
template <Device D>
class OwnerSum {
 public:
  explicit OwnerSum(int ranks) : sent_(static_cast<std::size_t>(ranks)), received_(sent_.size()) {}

  /// Of all parts of an array of `length` with `kept` values other than zero.
  static std::size_t bytes(std::size_t kept, std::size_t length) {
    return sizeof(float) * std::min(length, kept + IndexCode(kept, length).words());
  }

  /// What `average` needs for the messages about an array of `length`.
  [[nodiscard]] std::size_t room_bytes(std::size_t length) const {
    return 2 * sent_.size() * stride_for(parts_of(std::min(length, chunk_length())));
  }

  void average(Channel& channel, D& device, std::span<float> values, std::span<std::byte> room) {
    for (std::size_t i = 0; i * chunk_length() < values.size(); ++i)
      average_chunk(channel, device, Range{0, values.size()}.chunk(i, chunk_length()).of(values), room);
  }

 private:
  static constexpr Chain<Threshold, Dense> nonzeros{{0}, {}};

  [[nodiscard]] std::size_t chunk_length() const { return chunk_length_among<D>(sent_.size()); }
  [[nodiscard]] Partition parts_of(std::size_t length) const {
    return {length, static_cast<int>(sent_.size()), cache_line / sizeof(float)};
  }
  static std::size_t stride_for(const Partition& parts) {
    return round_up(nonzeros.max_bytes(parts.longest()), cache_line);
  }

  void average_chunk(Channel& channel, D& device, std::span<float> values, std::span<std::byte> room) {
    const int self = channel.rank();
    const Partition parts = parts_of(values.size());
    const std::size_t stride = stride_for(parts);
    const auto place = [&](std::size_t box, int rank) {
      return room.subspan((box * sent_.size() + static_cast<std::size_t>(rank)) * stride, stride);
    };
    const auto outgoing = [&](int rank) { return place(0, rank).first(length(sent_, rank)[0]); };
    const auto incoming = [&](int rank) { return place(1, rank).first(length(received_, rank)[0]); };
    const auto received_length = [&](int rank) { return std::as_writable_bytes(length(received_, rank)); };
    const std::span<float> own = parts[self].of(values);

    for (int rank = 0; rank < channel.size(); ++rank) {
      length(rank == self ? received_ : sent_, rank)[0] =
          encode(device, parts[rank].of(values), place(rank == self ? 1 : 0, rank));
    }
    channel.host().all_to_all([&](int to) { return std::as_bytes(length(sent_, to)); }, received_length);
    channel.device().all_to_all(outgoing, incoming);
    device.zero(std::as_writable_bytes(own));
    for (int rank = 0; rank < channel.size(); ++rank)
      decode_add(device, incoming(rank), 1 / static_cast<float>(channel.size()), own);

    length(received_, self)[0] = encode(device, own, place(1, self));
    channel.host().all_gather(received_length);
    channel.device().all_gather(incoming);
    device.zero(std::as_writable_bytes(values));
    for (int rank = 0; rank < channel.size(); ++rank)
      decode_add(device, incoming(rank), 1, parts[rank].of(values));
  }

  static std::span<std::uint32_t> length(std::vector<std::uint32_t>& lengths, int rank) {
    return std::span(lengths).subspan(static_cast<std::size_t>(rank), 1);
  }

  /// A message's length tells its form.
  static std::uint32_t encode(D& device, std::span<const float> part, std::span<std::byte> room) {
    const std::size_t listed = part.empty() ? 0 : nonzeros.encode(device, part, room, 0);
    return static_cast<std::uint32_t>(listed < part.size_bytes() ? listed
                                                                 : Dense::encode(device, part, room, 0));
  }

  static void decode_add(D& device, std::span<const std::byte> message, float factor, std::span<float> sums) {
    message.size() == sums.size_bytes() ? Dense::decode_add(device, message, factor, sums)
                                        : nonzeros.decode_add(device, message, factor, sums);
  }

  std::vector<std::uint32_t> sent_;  ///< The lengths of this round's messages, by peer.
  std::vector<std::uint32_t> received_;
};

}  // namespace gradwire::detail
