#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <span>
#include <utility>
#include <vector>

#include "gradwire/train/tally.hpp"

namespace gradwire {

/// Measures the throughput and latency of steps or batches.
class Pace {
 public:
  /// The first `untimed` steps, which warm caches and allocate, are left out unless there are no others.
  explicit Pace(Count untimed = 5) : untimed_(static_cast<std::size_t>(std::max<std::int64_t>(untimed, 0))) {}

  void add(Count samples, double seconds) {
    if (added_++ == untimed_) {
      samples_ = 0;
      latencies_.clear();
    }
    samples_ += samples;
    latencies_.push_back(static_cast<float>(seconds));
  }

  /// All ranks call this together. It gives "samples_per_second", by the time of the slowest rank, and
  /// "latency_ms_mean", "_p50", "_p90", "_p95", "_p99" and "_max" over the latencies of all ranks.
  GRADWIRE_COLD [[nodiscard]] NamedValues over_all_ranks(AnyBackend& world) const {
    return detail::reduce_metrics(world, std::array{part()})[0];
  }

  // For gradwire's own use.
  [[nodiscard]] detail::MetricPart part() const {
    detail::Packet own;
    own.put(samples_);
    own.put_all(latencies_);
    return {std::move(own), summary_of};
  }

 private:
  static NamedValues summary_of(std::span<detail::Packet> packets) {
    std::int64_t samples = 0;
    double slowest = 0;
    std::vector<double> all;
    for (detail::Packet& packet : packets) {
      samples += packet.take<std::int64_t>();
      const auto latencies = packet.take_all<std::vector<float>>();
      const auto added = all.insert(all.end(), latencies.begin(), latencies.end());
      slowest = std::max(slowest, std::accumulate(added, all.end(), 0.0));
    }
    if (slowest == 0) return {};
    std::sort(all.begin(), all.end());
    NamedValues values{{"samples_per_second", static_cast<double>(samples) / slowest},
                       {"latency_ms_mean",
                        1e3 * std::accumulate(all.begin(), all.end(), 0.0) / static_cast<double>(all.size())},
                       {"latency_ms_max", 1e3 * all.back()}};
    for (const std::size_t percent : {50U, 90U, 95U, 99U})
      values[detail::text("latency_ms_p", percent)] =
          1e3 * all[detail::ceil_div(percent * all.size(), 100) - 1];
    return values;
  }

  std::size_t untimed_;
  std::size_t added_ = 0;
  std::int64_t samples_ = 0;
  std::vector<float> latencies_;
};

}  // namespace gradwire
