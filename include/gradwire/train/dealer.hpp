#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "gradwire/comm/changing_world.hpp"
#include "gradwire/core/algorithms.hpp"
#include "gradwire/train/run_plan.hpp"

namespace gradwire::detail {

/// One member's samples for one step: a range of the order of a pass.
struct Lot {
  std::int64_t pass = 0;
  Range samples;
};

/// Deals each sample of a pass to one member of a swarm. Every member keeps the same books, without a
/// message.
///
/// A step has a lot for each seat. Lots count as done once an average, or a synchronous step, has shared what
/// was learnt from them. Those of a member that dies before that, or that a slow member has not
/// come to in a round that ends by the clock, are dealt again before any new ones.
class Dealer {
 public:
  /// The number of samples, and how they are cut into lots.
  struct Deck {
    std::size_t samples, lot;
    bool drop_last;
  };

  [[nodiscard]] int seats() const { return static_cast<int>(seats_.size()); }
  /// It is `seats()` for one that has none.
  [[nodiscard]] int seat_of(MemberId member) const {
    return static_cast<int>(std::ranges::find(seats_, member) - seats_.begin());
  }
  /// The steps whose lots have been given out.
  [[nodiscard]] std::int64_t booked() const { return booked_; }

  /// At the start of a run, or when it is resumed by other processes.
  void start(const Attendance& attendance, std::span<const MemberId> members) {
    settled_ = attendance.serial;
    unseat_all_but(members);
    seat_newcomers(members);
  }

  /// The lot of a member in the step that is so many `ahead` of the next to be booked.
  [[nodiscard]] Lot lot_of(MemberId member, std::int64_t ahead, const Deck& deck, const Position& at) const {
    Cursor cursor = cursor_at(at);
    Lot lot;
    for (std::int64_t left = seat_of(member) < seats() ? ahead * seats() + seat_of(member) : -1; left >= 0;
         --left)
      lot = draw(cursor, deck, at.pass);
    return lot;
  }

  /// Books the next steps, of which each member has taken as many as `taken` says.
  void book(FunctionRef<std::int64_t(MemberId)> taken, const Deck& deck, Position& at) {
    std::int64_t steps = 0;
    for (const MemberId member : seats_) steps = std::max(steps, taken(member));
    Cursor cursor = cursor_at(at);
    for (std::int64_t step = 0; step < steps; ++step) {
      for (const MemberId member : seats_) {
        const Lot lot = draw(cursor, deck, at.pass);
        if (lot.samples.empty()) continue;
        step < taken(member) ? unshared_.push_back({member, booked_ + step + 1, lot})
                             : returned_.push_back(lot);
      }
    }
    returned_.erase(returned_.begin(), returned_.begin() + static_cast<std::ptrdiff_t>(cursor.returned));
    at.samples_in_pass = static_cast<std::int64_t>(cursor.fresh);
    booked_ += steps;
  }

  [[nodiscard]] bool has_settled(const Attendance& attendance) const { return attendance.serial == settled_; }

  /// After an average or a synchronous step. A lot is shared once each of the `fragments` has been averaged
  /// after it. A member that is to leave loses its seat, and the lots that it got after it had said so.
  void settle(const Attendance& attendance, std::span<const MemberId> members, std::int64_t fragments) {
    settled_ = attendance.serial;
    for (const Attendance::Entry& entry : attendance.entries) {
      for (Dealt& dealt : unshared_) {
        if (dealt.member == entry.member && dealt.step <= entry.progress) ++dealt.averages;
      }
      if (entry.leaves != 0 && std::erase(seats_, entry.member) > 0) retired_.push_back(entry.member);
    }
    std::erase_if(unshared_, [&](const Dealt& dealt) { return dealt.averages >= fragments; });
    unseat_all_but(members);
  }

  /// Whether the member has no seat, and all that it has learnt is shared.
  [[nodiscard]] bool is_done_with(MemberId member) const {
    return is_in(retired_, member) &&
           !any_of(unshared_, [&](const Dealt& dealt) { return dealt.member == member; });
  }

  void seat_newcomers(std::span<const MemberId> members) {
    for (const MemberId member : members) {
      if (!is_in(seats_, member) && !is_in(retired_, member)) seats_.push_back(member);
    }
  }

  [[nodiscard]] bool has_dealt_pass(const Deck& deck, const Position& at) const {
    Cursor cursor = cursor_at(at);
    return draw(cursor, deck, at.pass).samples.empty();
  }

  GRADWIRE_COLD void visit_state(StateVisitor visit) {
    Packet books;
    books.put(booked_);
    books.put(settled_);
    books.put_all(seats_);
    books.put_all(retired_);
    books.put_all(returned_);
    books.put_all(unshared_);
    visit(records_state("trainer/dealer", books.bytes(), Spread::same));
    *this = {};
    if (books.exhausted()) return;
    booked_ = books.take<std::int64_t>();
    settled_ = books.take<std::uint64_t>();
    books.take_all(seats_);
    books.take_all(retired_);
    books.take_all(returned_);
    books.take_all(unshared_);
  }

 private:
  struct Dealt {
    std::int64_t member, step;
    Lot lot;
    std::int64_t averages = 0;  ///< Those that have included it.
  };

  struct Cursor {
    std::size_t returned, end_of_returned, fresh;
  };

  [[nodiscard]] Cursor cursor_at(const Position& at) const {
    return {0, returned_.size(), static_cast<std::size_t>(at.samples_in_pass)};
  }

  [[nodiscard]] Lot draw(Cursor& cursor, const Deck& deck, std::int64_t pass) const {
    if (cursor.returned < cursor.end_of_returned) return returned_[cursor.returned++];
    const std::size_t left = deck.samples - std::min(cursor.fresh, deck.samples);
    const std::size_t length = deck.drop_last && left < deck.lot
                                   ? 0
                                   : std::min(left, samples_to_take(left, deck.lot, deck.drop_last));
    cursor.fresh += length;
    return {pass, {cursor.fresh - length, cursor.fresh}};
  }

  /// It takes back the unshared lots of all who have no seat then, but for those that a retired member is
  /// still sharing.
  void unseat_all_but(std::span<const MemberId> members) {
    for (std::vector<MemberId>* list : {&seats_, &retired_})
      std::erase_if(*list, [&](MemberId member) { return !is_in(members, member); });
    const auto is_orphan = [this](const Dealt& dealt) {
      const auto member = static_cast<MemberId>(dealt.member);
      return !is_in(seats_, member) && (dealt.averages == 0 || !is_in(retired_, member));
    };
    for (const Dealt& dealt : unshared_) {
      if (is_orphan(dealt)) returned_.push_back(dealt.lot);
    }
    std::erase_if(unshared_, is_orphan);
  }

  std::int64_t booked_ = 0;
  std::uint64_t settled_ = 0;  ///< The serial of the last attendance.
  std::vector<MemberId> seats_;
  std::vector<MemberId> retired_;  ///< They are about to leave.
  std::vector<Lot> returned_;
  std::vector<Dealt> unshared_;
};

}  // namespace gradwire::detail
