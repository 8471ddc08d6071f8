#pragma once

// What one rank sends in a step, by formula. The tests compare it with the counts of real steps.

#include <algorithm>
#include <cstddef>
#include <gradwire/compress/any_codec.hpp>
#include <gradwire/step/owner_sum.hpp>

namespace perf {

/// The mean over ranks, each on a host of its own or all on one.
struct Traffic {
  double bytes = 0;
  double messages = 0;

  friend Traffic operator+(Traffic a, Traffic b) { return {a.bytes + b.bytes, a.messages + b.messages}; }
  friend Traffic operator*(double times, Traffic each) { return {times * each.bytes, times * each.messages}; }
};

/// `GradientSync` on the host, for buckets that are one square matrix each.
class TrafficModel {
 public:
  TrafficModel(std::size_t ranks, gradwire::detail::Reach reach) : ranks_(ranks), reach_(reach) {}

  /// Once a step: the meeting at its beginning, and the verdict.
  [[nodiscard]] Traffic control() const { return to_all(64) + to_all(16); }

  /// A sparse codec is taken to keep `kept` values, chosen independently by each rank.
  [[nodiscard]] Traffic bucket(const gradwire::AnyCodec& codec, std::size_t side, std::size_t kept,
                               std::size_t message_bytes) const {
    const auto& traits = codec.traits();
    const std::size_t count = side * side;
    if (const std::size_t factor = codec.factor_length({side, side}, 0); factor > 0)
      return static_cast<double>(traits.rounds) * all_reduce(sizeof(float) * factor);
    if (traits.by_owner) return 2 * to_all(codec.max_bytes(count / ranks_));
    if (traits.block > 0 || traits.rounds > 0) return 2 * by_owner(codec.max_bytes(count), chunks(count));
    return (traits.exact ? Traffic{} : to_all(16)) + sparse(count, kept, message_bytes);
  }

 private:
  [[nodiscard]] Traffic to_all(std::size_t bytes) const {
    return static_cast<double>(ranks_ - 1) * Traffic{static_cast<double>(bytes), 1};
  }

  /// One N-th of `bytes` to each other rank.
  [[nodiscard]] Traffic by_owner(std::size_t bytes, std::size_t rounds) const {
    return static_cast<double>(ranks_ - 1) *
           Traffic{static_cast<double>(bytes) / static_cast<double>(ranks_), static_cast<double>(rounds)};
  }

  /// What one chunk takes of each rank's share.
  [[nodiscard]] std::size_t window_bytes() const {
    return gradwire::detail::chunk_bytes(gradwire::detail::HostMemory(), reach_, ranks_ - 1);
  }

  /// A step's chunks are whole pairs of tiles.
  [[nodiscard]] std::size_t chunks(std::size_t count) const {
    namespace detail = gradwire::detail;
    return detail::ceil_div(
        count, ranks_ * detail::round_up(window_bytes() / sizeof(float), 2 * gradwire::Host::tile_length));
  }

  /// Parts are whole cache lines, so of a short array some ranks own nothing.
  [[nodiscard]] Traffic all_reduce(std::size_t bytes) const {
    if ((bytes <= 1024 && bytes * (ranks_ - 1) <= 4096) ||
        (ranks_ == 2 && reach_ == gradwire::detail::Reach::network))
      return to_all(bytes);
    const std::size_t owners = std::min(ranks_, gradwire::detail::ceil_div(bytes, 64));
    Traffic each = by_owner(bytes, 1);
    each.messages *= static_cast<double>(owners) / static_cast<double>(ranks_);
    return 2 * each;
  }

  [[nodiscard]] Traffic sparse(std::size_t count, std::size_t kept, std::size_t message_bytes) const {
    using Sum = gradwire::detail::OwnerSum<gradwire::Host>;
    std::size_t untouched = count;
    for (std::size_t rank = 0; rank < ranks_; ++rank) untouched = untouched * (count - kept) / count;
    const std::size_t summed = Sum::bytes(kept, count) + Sum::bytes(count - untouched, count);
    if (message_bytes <= summed / ranks_ + 64) return to_all(message_bytes);
    return by_owner(summed, 2) + 2 * to_all(8);
  }

  std::size_t ranks_;
  gradwire::detail::Reach reach_;
};

}  // namespace perf
