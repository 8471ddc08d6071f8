#pragma once

// Ranks tell each other of their long waits. Two that wait for each other in different calls, of which
// neither would hear otherwise, can then both say so.

#include <algorithm>
#include <array>
#include <bitset>
#include <cstddef>
#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "gradwire/core/algorithms.hpp"
#include "gradwire/core/text.hpp"

namespace gradwire::detail {

/// Such as "rank 1, rank 2 and rank 5".
GRADWIRE_COLD inline std::string list_of_ranks(const std::vector<int>& ranks) {
  constexpr std::size_t most = 16;
  std::string words;
  for (std::size_t i = 0; i < std::min(ranks.size(), most); ++i) {
    if (i > 0) words += i + 1 == ranks.size() ? " and " : ", ";
    words += text("rank ", ranks[i]);
  }
  return ranks.size() > most ? text(words, " and ", ranks.size() - most, " more") : words;
}

/// What one rank waits for on one channel. It travels between ranks as it is.
struct Wait {
  /// Higher ranks are left out, so that a wait fits a message that MPI sends at once.
  using Ranks = std::bitset<4096>;

  int rank = 0;
  int channel = 0;
  Ranks awaited{};   ///< None once the wait has ended.
  bool any = false;  ///< One of them would end it.
  std::array<char, 63> operation{};

  bool operator==(const Wait&) const = default;

  static void add(Ranks& ranks, int rank) {
    if (static_cast<std::size_t>(rank) < ranks.size()) ranks.set(static_cast<std::size_t>(rank));
  }

  [[nodiscard]] bool awaits(int other) const {
    return static_cast<std::size_t>(other) < awaited.size() && awaited[static_cast<std::size_t>(other)];
  }

  /// Such as "in step for rank 0".
  GRADWIRE_COLD [[nodiscard]] std::string describe() const {
    std::vector<int> ranks;
    for (int other = 0; other < static_cast<int>(awaited.size()); ++other) {
      if (awaits(other)) ranks.push_back(other);
    }
    return text("in ", operation.data(), " for ", any ? "any rank" : list_of_ranks(ranks));
  }
};

/// The waits that have been announced and have not ended. Any thread may use it.
class WaitTable {
 public:
  GRADWIRE_COLD void update(const Wait& wait) {
    const std::scoped_lock lock(mutex_);
    const auto key = [](const Wait& each) { return std::pair(each.rank, each.channel); };
    std::erase_if(waits_, [&](const Wait& each) { return key(each) == key(wait); });
    const std::size_t place =
        partition_index(waits_, [&](const Wait& each) { return key(each) < key(wait); });
    if (wait.awaited.any()) waits_.insert(waits_.begin() + static_cast<std::ptrdiff_t>(place), wait);
  }

  GRADWIRE_COLD [[nodiscard]] std::vector<Wait> all() {
    const std::scoped_lock lock(mutex_);
    return waits_;
  }

 private:
  std::mutex mutex_;
  std::vector<Wait> waits_;  ///< In the order of rank and channel.
};

/// Carries waits to all ranks of the world, apart from every channel. Neither call waits.
class WaitExchange {
 public:
  virtual ~WaitExchange() = default;
  virtual void announce(const Wait& /*wait*/) {}
  /// The waits of all ranks, this one among them, or nothing where ranks have no way to tell each other.
  virtual std::optional<std::vector<Wait>> announced() { return std::nullopt; }
};

/// The waits that can end only if a waiting rank acts. That proves no deadlock, since the rank may have
/// another thread.
GRADWIRE_COLD inline std::vector<Wait> blocked_among(std::vector<Wait> waits) {
  for (;;) {
    Wait::Ranks waiting;
    for (const Wait& wait : waits) Wait::add(waiting, wait.rank);
    const auto can_end = [&](const Wait& wait) {
      return wait.any ? (wait.awaited & ~waiting).any() : (wait.awaited & waiting).none();
    };
    if (std::erase_if(waits, can_end) == 0) return waits;
  }
}

/// Announces the long waits of one channel, and learns what the awaited ranks are doing.
class WaitMonitor {
 public:
  enum class Finding : std::uint8_t { nothing, deadlock, cannot_know };
  static constexpr std::string_view meanwhile = " Meanwhile ";

  WaitMonitor(WaitExchange& exchange, int rank, int channel, std::span<const int> members)
      : exchange_(&exchange), own_{.rank = rank, .channel = channel}, members_(members) {}

  /// Called again and again in a long wait. With none `absent`, the wait is for any other member.
  GRADWIRE_COLD Finding look(std::string_view operation, std::span<const int> absent) {
    Wait wait{.rank = own_.rank, .channel = own_.channel, .any = absent.empty()};
    operation.copy(wait.operation.data(), wait.operation.size() - 1);
    for (const int rank : wait.any ? members_ : absent) {
      if (rank != wait.rank) Wait::add(wait.awaited, rank);
    }
    announced_ = true;
    if (std::exchange(own_, wait) != wait) exchange_->announce(wait);
    const std::optional<std::vector<Wait>> all = exchange_->announced();
    if (!all) return Finding::cannot_know;
    const std::vector<Wait> blocked = blocked_among(*all);
    const bool deadlock = contains(blocked, own_);
    if (deadlock || !saw_deadlock_) others_ = describe_awaited(deadlock ? blocked : *all);
    saw_deadlock_ = saw_deadlock_ || deadlock;
    return deadlock ? Finding::deadlock : Finding::nothing;
  }

  /// The wait is over.
  void end() {
    if (announced_) retract();
  }

  /// Such as " Meanwhile rank 1 waited in step for rank 0.", or empty. A deadlock stays in it after the other
  /// side has given up.
  [[nodiscard]] const std::string& others() const { return others_; }

 private:
  GRADWIRE_COLD void retract() {
    announced_ = saw_deadlock_ = false;
    others_.clear();
    own_.awaited.reset();
    exchange_->announce(own_);
  }

  GRADWIRE_COLD [[nodiscard]] std::string describe_awaited(const std::vector<Wait>& waits) const {
    constexpr std::size_t most = 3;
    std::map<std::string, std::vector<int>> ranks_by_wait;
    for (const Wait& wait : waits) {
      if (own_.awaits(wait.rank)) ranks_by_wait[wait.describe()].push_back(wait.rank);
    }
    std::string words;
    std::size_t count = 0;
    for (const auto& [wait, ranks] : ranks_by_wait) {
      if (++count > most) break;
      words += text(count == 1 ? meanwhile : "; ", list_of_ranks(ranks), " waited ", wait);
    }
    return words.empty() ? words : words + ".";
  }

  WaitExchange* exchange_;
  Wait own_;
  std::span<const int> members_;
  std::string others_;
  bool announced_ = false, saw_deadlock_ = false;
};

}  // namespace gradwire::detail
