#pragma once

#include <algorithm>
#include <array>
#include <chrono>
#include <cstddef>
#include <cstring>
#include <span>

#include "gradwire/comm/options.hpp"
#include "gradwire/device/stream_copy.hpp"

namespace gradwire::detail {

/// Copies pieces into memory that another core has just read. Where the two cores share a cache, that is
/// fastest through it. Where they do not, taking each line back from the reader costs several times as much
/// as writing past the caches. Ranks may move between cores, so it times both ways now and then.
class StagingCopy {
 public:
  void operator()(std::span<const std::byte> from, std::byte* to) {
    if (from.size() < least_bytes) return void(std::memcpy(to, from.data(), from.size()));
    const auto start = std::chrono::steady_clock::now();
    streams() ? stream_copy(from, to) : void(std::memcpy(to, from.data(), from.size()));
    count(Seconds(std::chrono::steady_clock::now() - start).count() / static_cast<double>(from.size()));
  }

  /// Whether the next piece goes past the caches. Its reader then waits for memory, so that must gain much.
  [[nodiscard]] bool streams() const {
    return piece_ < 2 * tries ? piece_ >= tries : best_[0] > 2 * best_[1];
  }

  /// Takes note of a piece. The first of each way still pays for the other, and does not count.
  void count(double seconds_per_byte) {
    if (piece_ < 2 * tries) {
      double& best = best_[piece_ / tries];
      best = piece_ % tries <= 1 ? seconds_per_byte : std::min(best, seconds_per_byte);
    }
    piece_ = (piece_ + 1) % period;
  }

 private:
  static constexpr std::size_t least_bytes = 16 << 10;
  /// Each period of pieces starts with some tries through the cache, and as many past it.
  static constexpr std::size_t period = 256, tries = 3;

  std::size_t piece_ = 0;
  std::array<double, 2> best_{};  ///< Seconds per byte, through the cache and past it.
};

}  // namespace gradwire::detail
