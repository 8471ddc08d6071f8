#pragma once

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <span>

#include "gradwire/comm/channel.hpp"
#include "gradwire/core/copy.hpp"
#include "gradwire/core/device.hpp"
#include "gradwire/core/verdict.hpp"
#include "gradwire/step/inflow.hpp"
#include "gradwire/step/plan.hpp"

namespace gradwire::detail {

/// What one rank learns of a tile while it is exchanged.
struct Findings {
  double squares;           ///< Of a mean that this rank alone counts.
  double common_squares;    ///< Of a mean that every rank has whole, and counts for itself.
  double faults;            ///< Above 0 if it kept an inf or a NaN from a codec.
  double gradient_squares;  ///< Of its own gradient, under an `InflowLimit`.
  double checksum;          ///< Of a slice of its weights.
};

struct AllFindings {
  const Findings* first;
  std::size_t count;

  [[nodiscard]] GRADWIRE_INLINE double sum(double Findings::*field) const {
    double total = 0;
    for (std::size_t i = 0; i < count; ++i) total += first[i].*field;
    return total;
  }
};

/// What a rank tells the others of its findings.
struct Vote {
  double squares;  ///< NaN after a fault.
  float gradient_norm;
  std::uint32_t checksum;
};

inline constexpr double largest_float = 0x1.fffffep127;

struct CastVote {
  AllFindings findings;
  double weight;  ///< Of this rank's gradient in the mean.
  bool with_common;
  Vote* vote;

  GRADWIRE_INLINE void operator()() const {
    const double squares =
        findings.sum(&Findings::squares) + (with_common ? findings.sum(&Findings::common_squares) : 0);
    *vote = {findings.sum(&Findings::faults) == 0 ? squares : not_a_number(),
             static_cast<float>(min(weight * sqrt(findings.sum(&Findings::gradient_squares)), largest_float)),
             static_cast<std::uint32_t>(static_cast<std::uint64_t>(findings.first->checksum))};
  }
};

/// Makes a vote of the verdict that the ranks of one seat on all hosts have taken on their share.
struct RelayVote {
  const Verdict* verdict;
  const double* checksum;
  std::uint32_t seat;
  Vote* vote;

  /// To pass a drift on, it gives a checksum that no other seat has.
  GRADWIRE_INLINE void operator()() const {
    *vote = {verdict->norm * verdict->norm, static_cast<float>(min(verdict->inflow, largest_float)),
             verdict->drifted ? seat : static_cast<std::uint32_t>(static_cast<std::uint64_t>(*checksum))};
  }
};

/// Every rank adds the same numbers in the same order, so all decide alike.
struct Decide {
  const Vote* votes;
  int ranks;
  AllFindings common;  ///< None if a vote has their squares.
  double clip_norm, ceiling;
  Verdict* verdict;

  GRADWIRE_INLINE void operator()() const {
    double squares = common.sum(&Findings::common_squares);
    Inflow inflow;
    bool finite = true, drifted = false;
    for (int rank = 0; rank < ranks; ++rank) {
      finite = finite && is_finite(votes[rank].squares);
      drifted = drifted || votes[rank].checksum != votes[0].checksum;
      squares += votes[rank].squares;
      inflow.add(votes[rank].gradient_norm);
    }
    *verdict = inflow.verdict(finite && !drifted ? squares : not_a_number(), clip_norm, ceiling);
    verdict->drifted = drifted;
  }
};

struct Veto {
  Verdict* verdict;

  GRADWIRE_INLINE void operator()() const { verdict->applied = false; }
};

/// Takes the verdict of each step on the device. Only `wait` waits for it.
///
/// On the host each tile has findings of its own, and on a GPU each bucket, so their sum depends neither on
/// threads nor on overlap. The host's vote leaves out the common squares, and can travel beside the messages
/// that make them. GPUs of different sizes add in different orders, so there all ranks go by rank 0's.
template <Device D>
class VoteCounter {
 public:
  static constexpr bool votes_early = std::same_as<D, Host>;

  GRADWIRE_COLD VoteCounter(const D& device, int ranks, const Plan& plan, double clip_norm)
      : tiles_(plan.tiles()),
        count_(std::max<std::size_t>(votes_early ? tiles_.size() : plan.buckets().size(), 1)),
        findings_(device.template allocate<std::byte>(sizeof(Findings) * count_)),
        votes_(device.template allocate<std::byte>(sizeof(Vote) * static_cast<std::size_t>(ranks))),
        verdict_(device.template allocate<std::byte>(sizeof(Verdict))),
        clip_norm_(clip_norm),
        readback_(device) {}

  [[nodiscard]] double clip_norm() const { return clip_norm_; }

  void open(const D& device) const { device.zero(findings_.span()); }

  /// Sends this rank's vote. `weight` is that of its gradient.
  void cast(Channel& channel, const D& device, double weight) {
    device.once(
        CastVote{{first(), count_}, weight, !votes_early && channel.rank() == 0, votes() + channel.rank()});
    send(channel);
  }

  /// Replaces a vote that has left before all findings were complete. All ranks must do so.
  GRADWIRE_COLD void cast_again(Channel& channel, const D& device, double weight) {
    channel.device().group().finish(ticket_);
    cast(channel, device, weight);
  }

  /// Sends what an `earlier` vote has decided, in which this rank has taken part with other ranks.
  void relay(Channel& channel, const D& device, const VoteCounter& earlier) {
    device.once(RelayVote{earlier.verdict(), earlier.checksum(), static_cast<std::uint32_t>(channel.rank()),
                          votes() + channel.rank()});
    send(channel);
  }

  /// Once all findings are complete. `ceiling` is that of an `InflowLimit`.
  void decide(Channel& channel, const D& device, double ceiling) {
    channel.device().group().finish(ticket_);
    device.once(
        Decide{votes(), channel.size(), {first(), votes_early ? count_ : 0}, clip_norm_, ceiling, verdict()});
    readback_.request(verdict());
  }

  /// Turns a verdict that applies the step into one that skips it.
  void veto(const D& device) {
    device.once(Veto{verdict()});
    readback_.request(verdict());
  }

  /// Takes the verdict that other ranks have come to.
  GRADWIRE_COLD void adopt(const D& device, const Verdict& theirs) {
    device.upload(object_bytes(theirs), verdict_.span());
    readback_.request(verdict());
  }

  Verdict wait(Channel& channel) {
    channel.wait_while([&] { return readback_.pending(); });
    return readback_.value();
  }

  /// Only on the host. It is the same on all ranks.
  [[nodiscard]] double common_squares() const {
    return AllFindings{first(), count_}.sum(&Findings::common_squares);
  }

  // These point into the device's memory.
  [[nodiscard]] Findings* findings(std::size_t tile) const {
    return first() + (votes_early ? tile : tiles_[tile].bucket);
  }
  [[nodiscard]] double* checksum() const { return &first()->checksum; }
  [[nodiscard]] Verdict* verdict() const { return elements_in<Verdict>(verdict_.span()).data(); }

 private:
  void send(Channel& channel) {
    const Partition places{votes_.size(), channel.size()};
    if (!votes_early) return channel.device().all_gather(votes_.span(), places);
    const auto vote_of = [&](int rank) { return places[rank].of(votes_.span()); };
    ticket_ = channel.device().start_all_to_all([&](int /*to*/) { return vote_of(channel.rank()); }, vote_of);
  }

  [[nodiscard]] Findings* first() const { return elements_in<Findings>(findings_.span()).data(); }
  [[nodiscard]] Vote* votes() const { return elements_in<Vote>(votes_.span()).data(); }

  std::span<const Tile> tiles_;
  std::size_t count_;
  Buffer<std::byte> findings_, votes_, verdict_;
  double clip_norm_;
  Ticket ticket_ = 0;
  typename D::template Readback<Verdict> readback_;
};

}  // namespace gradwire::detail
