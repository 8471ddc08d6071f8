#pragma once

#include <cstddef>
#include <span>

#include "gradwire/comm/channel.hpp"
#include "gradwire/core/device.hpp"
#include "gradwire/core/verdict.hpp"

namespace gradwire::detail {

/// What one rank learns while its buckets are exchanged.
struct Findings {
  double squares;  ///< Of its share of the mean.
  double faults;   ///< Above 0 if it kept an inf or a NaN from a codec.
};

/// Every rank adds the same numbers in the same order, so all decide alike.
struct Decide {
  const Findings* findings;
  int ranks;
  double clip_norm;
  Verdict* verdict;

  GRADWIRE_INLINE void operator()() const {
    double squares = 0;
    bool finite = true;
    for (int rank = 0; rank < ranks; ++rank) {
      finite = finite && is_finite(findings[rank].squares) && findings[rank].faults == 0;
      squares += findings[rank].squares;
    }
    if (!finite || !is_finite(squares)) {
      *verdict = {not_a_number(), 1, false};
      return;
    }
    const double norm = sqrt(squares);
    *verdict = {norm, clip_factor(norm, clip_norm), true};
  }
};

/// Takes the verdict of each step on the device. Only `wait` waits for it.
template <Device D>
class Judge {
 public:
  GRADWIRE_COLD Judge(const D& device, int rank, int ranks, double clip_norm)
      : findings_(device.template allocate<std::byte>(sizeof(Findings) * static_cast<std::size_t>(ranks))),
        verdict_(device.template allocate<std::byte>(sizeof(Verdict))),
        own_(elements_in<Findings>(findings_.span()).data() + rank),
        decide_{own_ - rank, ranks, clip_norm, elements_in<Verdict>(verdict_.span()).data()},
        readback_(device) {}

  void open(const D& device) const { device.zero(std::as_writable_bytes(std::span(own_, 1))); }

  void decide(Channel& channel, const D& device) {
    channel.device().all_gather(findings_.span(), {findings_.size(), decide_.ranks});
    device.once(decide_);
    readback_.request(verdict());
  }

  Verdict wait(Channel& channel) {
    channel.wait_while([&] { return readback_.pending(); });
    return readback_.value();
  }

  // These point into the device's memory.
  [[nodiscard]] Findings* findings() const { return own_; }
  [[nodiscard]] const Verdict* verdict() const { return decide_.verdict; }

 private:
  Buffer<std::byte> findings_;
  Buffer<std::byte> verdict_;
  Findings* own_;
  Decide decide_;
  typename D::template Readback<Verdict> readback_;
};

}  // namespace gradwire::detail
