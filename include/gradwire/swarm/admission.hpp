// What all members do together when one is added.

#pragma once

#include <algorithm>
#include <vector>

#include "gradwire/comm/packets.hpp"
#include "gradwire/swarm/sponsor.hpp"
#include "gradwire/swarm/transactions.hpp"

namespace gradwire::detail {

/// Within a transaction: waits while `sponsor` calls `hand_over` with its rank, and returns whether the
/// newcomer has the run's state now. The others hear from the sponsor after each call.
GRADWIRE_COLD inline bool await_entry(const Transactions& transactions, MemberId sponsor,
                                      FunctionRef<Sponsor::Entry(int)> hand_over) {
  const std::vector<MemberId>& ids = transactions.membership().members;
  const auto rank = static_cast<int>(std::ranges::find(ids, sponsor) - ids.begin());
  Channel& members = *transactions.channel();
  auto entry = rank < members.size() ? Sponsor::Entry::under_way : Sponsor::Entry::failed;
  while (entry == Sponsor::Entry::under_way) {
    if (rank == members.rank()) entry = hand_over(rank);
    members.run("the entry of a newcomer", [&] { members.meet(Call("entry"), entry); });
    entry = members.note_of<Sponsor::Entry>(rank);
  }
  return entry == Sponsor::Entry::done;
}

/// Throws a `Mismatch` on those founders alone whose settings are not the oldest's.
GRADWIRE_COLD inline void require_settings_of_oldest(Channel& members, const Agreement& own) {
  Packet oldest;
  members.run("set-up check",
              [&] { oldest = broadcast_packet(members, "set-up check", Packet(own.facts())); });
  if (oldest.bytes() == own.facts()) return;
  throw Mismatch(text("rank ", members.rank(), " leaves the swarm, since ranks disagree on ",
                      Agreement(oldest.bytes()).difference("rank 0", own, text("rank ", members.rank())),
                      ".\nUse the same model and settings on every member."));
}

}  // namespace gradwire::detail
