#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "gradwire/comm/channel.hpp"
#include "gradwire/core/copy.hpp"
#include "gradwire/core/random.hpp"

namespace gradwire::detail {

/// A list of facts that must be the same on every rank, such as a model's tensors. Ranks compare a hash, and
/// exchange the lists only to word the error.
class Agreement {
 public:
  Agreement() = default;
  explicit Agreement(std::string facts) : facts_(std::move(facts)) {}

  /// Neither holds a tab or a line end; `in_quotes` makes a user's text so.
  GRADWIRE_COLD void add(std::string_view label, std::string_view value) {
    facts_ += text(label, "\t", value, "\n");
  }

  void add(const Agreement& more) { facts_ += more.facts_; }

  [[nodiscard]] const std::string& facts() const { return facts_; }
  [[nodiscard]] std::uint64_t hash() const { return hash_bytes(array_bytes(facts_)); }

  /// Part of an operation of `channel`.
  GRADWIRE_COLD void require(Channel& channel, std::string_view advice) const {
    channel.meet(Call("set-up check"), Summary{hash(), facts_.size()});
    int other = 1;
    while (other < channel.size() && channel.note_of<Summary>(other).hash == channel.note_of<Summary>(0).hash)
      ++other;
    if (other == channel.size()) return;

    const Agreement first(facts_of(channel, 0)), second(facts_of(channel, other));
    channel.disagree(text("ranks disagree on ",
                          first.difference(text("rank ", channel.group().world_rank(0)), second,
                                           text("rank ", channel.group().world_rank(other))),
                          ".\n", advice));
  }

  /// Such as "the codec: rank 0 has this, rank 1 has that", of the first fact that differs.
  GRADWIRE_COLD [[nodiscard]] std::string difference(std::string_view whose, const Agreement& other,
                                                     std::string_view whose_other) const {
    const auto ends = std::mismatch(facts_.begin(), facts_.end(), other.facts_.begin(), other.facts_.end());
    const auto same = static_cast<std::size_t>(ends.first - facts_.begin());
    const std::size_t start = same == 0 ? 0 : facts_.rfind('\n', same - 1) + 1;
    const Fact a = fact_at(facts_, start), b = fact_at(other.facts_, start);
    return text(a.label.empty() ? b.label : a.label, ": ", whose, " has ", a.value, ", ", whose_other,
                " has ", b.value);
  }

 private:
  struct Summary {
    std::uint64_t hash, length;
  };
  struct Fact {
    std::string_view label, value;
  };

  GRADWIRE_COLD std::string facts_of(Channel& channel, int rank) const {
    std::string facts = facts_;
    facts.resize(channel.note_of<Summary>(rank).length);
    channel.host().broadcast(array_bytes(facts), rank);
    return facts;
  }

  static Fact fact_at(std::string_view facts, std::size_t start) {
    if (start == facts.size()) return {"", "none"};
    const std::size_t tab = facts.find('\t', start);
    return {facts.substr(start, tab - start), facts.substr(tab + 1, facts.find('\n', tab) - tab - 1)};
  }

  std::string facts_;
};

}  // namespace gradwire::detail
