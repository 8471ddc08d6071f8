#pragma once

// Collectives for messages whose length only their sender knows.

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "gradwire/comm/backend.hpp"
#include "gradwire/core/copy.hpp"
#include "gradwire/core/packet.hpp"

namespace gradwire::detail {

/// Rank 0 gets every rank's packet, and the others get none.
GRADWIRE_COLD inline std::vector<Packet> gather_packets(AnyBackend& world, std::string_view operation,
                                                        Packet own) {
  Channel& channel = world.channel();
  std::vector<Packet> packets;
  channel.run(operation, [&] {
    channel.meet(Call(operation), std::uint64_t{own.bytes().size()});
    for (int rank = 0; rank < channel.size() && channel.rank() == 0; ++rank)
      packets.emplace_back(std::string(channel.note_of<std::uint64_t>(rank), '\0'));
    const auto bytes_of = [](Packet& packet) { return array_bytes(packet.bytes()); };
    channel.host().all_to_all([&](int to) { return to == 0 ? bytes_of(own) : std::span<std::byte>(); },
                              [&](int from) {
                                return packets.empty() ? std::span<std::byte>()
                                                       : bytes_of(packets[static_cast<std::size_t>(from)]);
                              });
  });
  if (!packets.empty()) packets[0] = std::move(own);
  return packets;
}

/// All ranks get rank 0's packet. Part of an operation of `channel`.
GRADWIRE_COLD inline Packet broadcast_packet(Channel& channel, std::string_view operation, Packet packet) {
  channel.meet(Call(operation), std::uint64_t{packet.bytes().size()});
  packet.bytes().resize(channel.note_of<std::uint64_t>(0));
  channel.host().broadcast(array_bytes(packet.bytes()), 0);
  return packet;
}

GRADWIRE_COLD inline Packet broadcast_packet(AnyBackend& world, std::string_view operation,
                                             const Packet& own) {
  Packet first;
  run_jointly(world.channel(), operation,
              [&](Channel& channel) { first = broadcast_packet(channel, operation, own); });
  return first;
}

/// Whether it is true on any rank.
inline bool on_any_rank(AnyBackend& world, std::string_view operation, bool own) {
  bool any = false;
  run_jointly(world.channel(), operation, [&](Channel& channel) {
    channel.meet(Call(operation), own);
    any = false;
    for (int rank = 0; rank < channel.size(); ++rank) any = any || channel.note_of<bool>(rank);
  });
  return any;
}

}  // namespace gradwire::detail
