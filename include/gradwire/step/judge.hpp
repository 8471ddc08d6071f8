#pragma once

#include <cstddef>
#include <span>

#include "gradwire/comm/channel.hpp"
#include "gradwire/core/device.hpp"
#include "gradwire/core/verdict.hpp"
#include "gradwire/step/inflow.hpp"

namespace gradwire::detail {

/// What one rank learns while its buckets are exchanged.
struct Findings {
  double squares;           ///< Of its share of the mean.
  double faults;            ///< Above 0 if it kept an inf or a NaN from a codec.
  double gradient_squares;  ///< Of its own gradient, under an `InflowLimit`.
  double checksum;          ///< Of a slice of its weights.
};

/// What it tells the others of that.
struct Vote {
  double squares;  ///< NaN after a fault.
  float gradient_norm;
  std::uint32_t checksum;
};

struct CastVote {
  const Findings* findings;
  double weight;  ///< Of this rank's gradient in the mean.
  Vote* vote;

  GRADWIRE_INLINE void operator()() const {
    constexpr double largest_float = 0x1.fffffep127;
    *vote = {findings->faults == 0 ? findings->squares : not_a_number(),
             static_cast<float>(min(weight * sqrt(findings->gradient_squares), largest_float)),
             static_cast<std::uint32_t>(static_cast<std::uint64_t>(findings->checksum))};
  }
};

/// Every rank adds the same numbers in the same order, so all decide alike.
struct Decide {
  const Vote* votes;
  int ranks;
  double clip_norm, ceiling;
  Verdict* verdict;

  GRADWIRE_INLINE void operator()() const {
    double squares = 0;
    Inflow inflow;
    bool finite = true, drifted = false;
    for (int rank = 0; rank < ranks; ++rank) {
      finite = finite && is_finite(votes[rank].squares);
      drifted = drifted || votes[rank].checksum != votes[0].checksum;
      squares += votes[rank].squares;
      inflow.add(votes[rank].gradient_norm);
    }
    if (!finite || !is_finite(squares) || drifted) {
      *verdict = {not_a_number(), 1, false, drifted};
      return;
    }
    const double norm = sqrt(squares);
    *verdict = {norm, clip_factor(norm, clip_norm), true};
    inflow.limit(*verdict, ceiling);
  }
};

/// Takes the verdict of each step on the device. Only `wait` waits for it.
template <Device D>
class Judge {
 public:
  GRADWIRE_COLD Judge(const D& device, int ranks, double clip_norm)
      : findings_(device.template allocate<std::byte>(sizeof(Findings))),
        votes_(device.template allocate<std::byte>(sizeof(Vote) * static_cast<std::size_t>(ranks))),
        verdict_(device.template allocate<std::byte>(sizeof(Verdict))),
        clip_norm_(clip_norm),
        readback_(device) {}

  void open(const D& device) const { device.zero(findings_.span()); }

  /// `weight` is that of this rank's gradient, and `ceiling` that of an `InflowLimit`.
  void decide(Channel& channel, const D& device, double weight, double ceiling) {
    Vote* const votes = elements_in<Vote>(votes_.span()).data();
    device.once(CastVote{findings(), weight, votes + channel.rank()});
    channel.device().all_gather(votes_.span(), {votes_.size(), channel.size()});
    device.once(Decide{votes, channel.size(), clip_norm_, ceiling, verdict()});
    readback_.request(verdict());
  }

  Verdict wait(Channel& channel) {
    channel.wait_while([&] { return readback_.pending(); });
    return readback_.value();
  }

  // These point into the device's memory.
  [[nodiscard]] Findings* findings() const { return elements_in<Findings>(findings_.span()).data(); }
  [[nodiscard]] Verdict* verdict() const { return elements_in<Verdict>(verdict_.span()).data(); }

 private:
  Buffer<std::byte> findings_, votes_, verdict_;
  double clip_norm_;
  typename D::template Readback<Verdict> readback_;
};

}  // namespace gradwire::detail
