#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>

#include "gradwire/train/tally.hpp"

namespace gradwire::detail {

/// Sums up one rank's `Drift`s.
class DriftStats {
 public:
  void add(const Drift& drift) {
    const auto delay = static_cast<std::uint64_t>(std::max<std::int64_t>(drift.delay, 0));
    ++bins_[delay < exact_bins ? delay
                               : exact_bins + static_cast<unsigned>(std::bit_width(delay / exact_bins)) - 1];
    ++count_;
    dropped_ += drift.dropped ? 1 : 0;
    delays_ += static_cast<double>(delay);
    distances_[drift.worker] += {1, drift.to_centre, drift.to_mean};
  }

  [[nodiscard]] double dropped() const { return dropped_; }

  /// The histogram counts delays of "0" to "7", then "8-15", "16-31" and so on.
  GRADWIRE_COLD [[nodiscard]] Tally tally() const {
    Tally tally;
    if (count_ == 0) return tally;
    tally.count("dropped_gradients", dropped_);
    tally.add("delay_mean", delays_ / static_cast<double>(count_), count_);
    for (const auto& [worker, sums] : distances_) {
      tally.add(text("distance_to_centre/", worker), sums.to_centre / sums.count);
      tally.add(text("distance_to_mean/", worker), sums.to_mean / sums.count);
    }
    for (std::size_t bin = 0; bin < bins_.size(); ++bin) {
      if (bins_[bin] == 0) continue;
      const std::uint64_t first = bin < exact_bins ? bin : exact_bins << (bin - exact_bins);
      tally.count(text("delay/", first, bin < exact_bins ? "" : text("-", 2 * first - 1)), bins_[bin]);
    }
    return tally;
  }

  void pack(Packet& packet) const {
    packet.put(bins_);
    packet.put(std::array{static_cast<double>(count_), dropped_, delays_});
    packet.put(std::uint64_t{distances_.size()});
    for (const auto& [worker, sums] : distances_) {
      packet.put(worker);
      packet.put(sums);
    }
  }

  /// Adds the statistics that `pack` has written.
  GRADWIRE_COLD void unpack(Packet& packet) {
    std::ranges::transform(bins_, packet.take<decltype(bins_)>(), bins_.begin(), std::plus());
    const auto [count, dropped, delays] = packet.take<std::array<double, 3>>();
    count_ += static_cast<std::int64_t>(count);
    dropped_ += dropped;
    delays_ += delays;
    for (auto left = packet.take<std::uint64_t>(); left > 0; --left) {
      Distances& sums = distances_[packet.take<int>()];
      sums += packet.take<Distances>();
    }
  }

 private:
  static constexpr std::uint64_t exact_bins = 8;

  struct Distances {
    double count = 0, to_centre = 0, to_mean = 0;

    Distances& operator+=(const Distances& more) {
      return *this = {count + more.count, to_centre + more.to_centre, to_mean + more.to_mean};
    }
  };

  std::array<double, exact_bins + 60> bins_{};
  std::int64_t count_ = 0;
  double dropped_ = 0, delays_ = 0;
  /// The key is the worker, since a simulator has many on one rank.
  std::map<int, Distances> distances_;
};

}  // namespace gradwire::detail
