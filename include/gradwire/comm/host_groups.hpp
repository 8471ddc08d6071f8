#pragma once

#include <cstddef>
#include <map>
#include <numeric>
#include <vector>

#include "gradwire/comm/channel.hpp"

namespace gradwire::detail {

/// A channel's ranks in groups of equal size, each of which lies on one host. Those are the hosts themselves
/// if all have as many ranks, and otherwise the largest groups into which all divide. They are numbered by
/// their first ranks.
struct HostGroups {
  int count = 0;
  int own = 0;
  int seat = 0;              ///< This rank's place in its group.
  std::vector<int> members;  ///< Of that group, as ranks of the channel.

  GRADWIRE_COLD explicit HostGroups(const Channel& channel) {
    struct Host {
      int ranks = 0, placed = 0, group = 0;
    };
    std::map<int, Host> hosts;
    const auto host_of = [&](int rank) -> Host& {
      return hosts[channel.link().host_of(channel.group().world_rank(rank))];
    };
    for (int rank = 0; rank < channel.size(); ++rank) ++host_of(rank).ranks;
    int length = 0;
    for (const auto& each : hosts) length = std::gcd(length, each.second.ranks);
    std::vector<int> groups;
    for (int rank = 0; rank < channel.size(); ++rank) {
      Host& host = host_of(rank);
      if (host.placed++ % length == 0) host.group = count++;  // NOLINT(clang-analyzer-core.DivideZero)
      groups.push_back(host.group);
    }
    own = groups[static_cast<std::size_t>(channel.rank())];
    for (int rank = 0; rank < channel.size(); ++rank) {
      if (rank == channel.rank()) seat = size();
      if (groups[static_cast<std::size_t>(rank)] == own) members.push_back(rank);
    }
  }

  [[nodiscard]] int size() const { return static_cast<int>(members.size()); }
};

}  // namespace gradwire::detail
