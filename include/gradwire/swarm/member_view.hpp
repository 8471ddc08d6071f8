#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <vector>

#include "gradwire/swarm/transactions.hpp"

namespace gradwire::detail {

/// The swarm as the program sees it, as of the last transaction that it knows of.
struct MemberView {
  std::shared_ptr<Channel> channel;
  std::vector<MemberId> members{};
  std::uint32_t number = 0;
  int min_ranks = 1;
  MemberId sponsor = 0, ready = 0;  ///< A member, and its newcomer who can enter now. Both are 0 without one.

  /// Takes the members of the transaction that is open, or of the last, and warns of those who are lost.
  void show_members(const Transactions& transactions, Node& node) {
    if (channel == transactions.channel()) return;
    const Membership& next = transactions.membership();
    std::ptrdiff_t lost = 0;
    node.use([&, this] {
      lost = std::ranges::count_if(members, [&](MemberId member) {
        return !is_in(next.members, member) && !node.protocol().leavers().contains(member);
      });
    });
    if (lost > 0)
      transactions.channel()->warn_once(text("the swarm has lost ", lost, " of its ", members.size(),
                                             " members, and goes on with ", next.members.size(), "."));
    *this = {transactions.channel(), next.members, next.number};
  }

  /// Takes all that the last commit has shown.
  void show(const Transactions& transactions, Node& node) {
    show_members(transactions, node);
    const std::span<const MemberNote> notes = transactions.notes();
    const auto found = std::ranges::find_if(notes, [](const MemberNote& note) { return note.ready != 0; });
    sponsor = found != notes.end() ? found->member : 0;
    ready = found != notes.end() ? found->ready : 0;
    min_ranks = transactions.min_ranks();
  }
};

}  // namespace gradwire::detail
