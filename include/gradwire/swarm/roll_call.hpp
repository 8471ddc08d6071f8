#pragma once

#include <cstdint>
#include <vector>

#include "gradwire/swarm/transactions.hpp"

namespace gradwire::detail {

/// How far each member had come at the last step that counted. A step in the background reports the progress
/// at its launch, and the program sees what it has found only once it has landed.
class RollCall {
 public:
  void set_own(const Attendance::Entry& own) { own_ = own; }
  void before_launch() { own_at_launch_ = own_; }
  [[nodiscard]] const Attendance::Entry& own(bool in_background) const {
    return in_background ? own_at_launch_ : own_;
  }

  /// After a step's commit. A loop that reports no progress takes no roll.
  void take(const Transactions& transactions) {
    const std::span<const MemberNote> notes = transactions.notes();
    if (notes[static_cast<std::size_t>(transactions.channel()->rank())].attendance.progress < 0) return;
    found_.serial = transactions.count();
    found_.entries.clear();
    for (const MemberNote& note : notes) found_.entries.push_back(note.attendance);
  }

  void show() { shown_ = found_; }
  [[nodiscard]] const Attendance& shown() const { return shown_; }

  /// For a newcomer.
  GRADWIRE_COLD void pack(Packet& packet) const {
    for (const Attendance* each : {&shown_, &found_}) {
      packet.put(each->serial);
      packet.put_all(each->entries);
    }
  }

  GRADWIRE_COLD void unpack(Packet& packet) {
    for (Attendance* each : {&shown_, &found_})
      *each = {packet.take<std::uint64_t>(), packet.take_all<std::vector<Attendance::Entry>>()};
  }

 private:
  Attendance::Entry own_{0, 0, 0, -1}, own_at_launch_ = own_;
  Attendance shown_, found_;
};

}  // namespace gradwire::detail
