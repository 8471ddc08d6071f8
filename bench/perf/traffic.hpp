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
    if (traits.low_rank && 4 * traits.low_rank->rank < side)
      return 2 * all_reduce(sizeof(float) * side * traits.low_rank->rank);
    if (traits.identity || traits.low_rank)
      return 2 * by_owner(sizeof(float) * count, windows(sizeof(float) * count));
    if (traits.block > 0) return 2 * by_owner(codec.max_bytes(count), chunks(count));
    return to_all(64) + sparse(count, kept, message_bytes);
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

  [[nodiscard]] std::size_t windows(std::size_t bytes) const {
    namespace detail = gradwire::detail;
    return detail::ceil_div(bytes, ranks_ * detail::chunk_bytes(detail::HostMemory(), reach_,
                                                                std::max<std::size_t>(1, ranks_ - 1)));
  }

  [[nodiscard]] std::size_t chunks(std::size_t count) const {
    return gradwire::detail::ceil_div(count, gradwire::detail::chunk_length_among<gradwire::Host>(ranks_));
  }

  /// Parts are whole cache lines, so of a short array some ranks own nothing.
  [[nodiscard]] Traffic all_reduce(std::size_t bytes) const {
    if (bytes <= 1024 && bytes * (ranks_ - 1) <= 4096) return to_all(bytes);
    const std::size_t owners = std::min(ranks_, gradwire::detail::ceil_div(bytes, 64));
    Traffic each = by_owner(bytes, windows(bytes));
    each.messages *= static_cast<double>(owners) / static_cast<double>(ranks_);
    return 2 * each;
  }

  [[nodiscard]] Traffic sparse(std::size_t count, std::size_t kept, std::size_t message_bytes) const {
    using Sum = gradwire::detail::OwnerSum<gradwire::Host>;
    std::size_t untouched = count;
    for (std::size_t rank = 0; rank < ranks_; ++rank) untouched = untouched * (count - kept) / count;
    const std::size_t summed = Sum::bytes(kept, count) + Sum::bytes(count - untouched, count);
    if (message_bytes <= summed / ranks_ + 64) return to_all(message_bytes);
    return by_owner(summed, 2 * chunks(count)) + static_cast<double>(2 * chunks(count)) * to_all(4);
  }

  std::size_t ranks_;
  gradwire::detail::Reach reach_;
};

}  // namespace perf
