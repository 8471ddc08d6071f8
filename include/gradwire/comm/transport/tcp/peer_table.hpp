#pragma once

#include <algorithm>
#include <iterator>
#include <map>

#include "gradwire/comm/transport/tcp/peer.hpp"

namespace gradwire::detail {

/// The peers of one rank, and through whose connections each is reached.
class PeerTable {
 public:
  auto begin() { return peers_.begin(); }
  auto end() { return peers_.end(); }
  [[nodiscard]] bool contains(int rank) const { return peers_.contains(rank); }

  /// One that is new has no connection and no relay.
  Peer& operator[](int rank) {
    const auto [entry, is_new] = peers_.try_emplace(rank);
    if (is_new) entry->second.via = rank;
    if (is_new) entry->second.sending.reserve(16);
    return entry->second;
  }

  Peer& next_hop(int rank) { return (*this)[(*this)[rank].via]; }

  /// From now on the frames for `rank` go to `via`. Returns whether that is a change.
  GRADWIRE_COLD bool route(int rank, int via) {
    auto& from = next_hop(rank).sending;
    (*this)[rank].via = via;
    auto& to = next_hop(rank).sending;
    if (&from == &to) return false;
    const auto is_for_it = [&](const auto& flow) { return flow.first->lanes[0].header.to == rank; };
    std::ranges::copy_if(from, std::back_inserter(to), is_for_it);
    std::erase_if(from, is_for_it);
    return true;
  }

  /// Those who were reached through it have no relay afterwards.
  GRADWIRE_COLD void erase(int rank) {
    for (auto& [other, each] : peers_) {
      if (each.via == rank || other == rank) route(other, other);
    }
    peers_.erase(rank);
  }

 private:
  std::map<int, Peer> peers_;
};

}  // namespace gradwire::detail
