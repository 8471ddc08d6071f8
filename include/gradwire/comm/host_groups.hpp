#pragma once

#include <cstddef>
#include <numeric>
#include <vector>

#include "gradwire/comm/channel.hpp"
#include "gradwire/core/algorithms.hpp"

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
      int id = 0, ranks = 0, placed = 0, group = 0;
    };
    std::vector<Host> hosts(static_cast<std::size_t>(channel.size()));  // Those without ranks are unused.
    const auto host_of = [&](int rank) -> Host& {
      const int id = channel.link().host_of(channel.group().world_rank(rank));
      Host& host =
          hosts[find_index(hosts, [&](const Host& each) { return each.ranks == 0 || each.id == id; })];
      host.id = id;
      return host;
    };
    for (int rank = 0; rank < channel.size(); ++rank) ++host_of(rank).ranks;
    int length = 0;
    for (const Host& host : hosts) length = std::gcd(length, host.ranks);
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
