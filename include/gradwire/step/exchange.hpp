#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>

#include "gradwire/compress/feedback.hpp"
#include "gradwire/step/judge.hpp"
#include "gradwire/step/round.hpp"

namespace gradwire::detail {

/// Each rank's share of a bucket.
template <Real T>
Partition shares_of(const Bucket& bucket, int ranks) {
  return {bucket.count, ranks, cache_line / sizeof(T)};
}

/// Of a chunk that is cut into a part for each rank, and whose parts should still be worth a message.
template <Device D>
constexpr std::size_t chunk_length_among(std::size_t ranks) {
  return std::max(D::chunk_length, ranks << 15U);
}

/// One bucket of one step.
template <Real T, Device D>
struct Submission {
  Channel& channel;
  D& device;
  const Round& round;
  const Bucket& bucket;
  std::span<const Tensor> tensors;  ///< By slot.
  const Feedback& feedback;
  std::span<const double> weights;  ///< The mean is the sum of the ranks' values times these.
  std::int64_t step;                ///< How many have been applied.
  std::uint64_t seed;               ///< Differs by rank, step and bucket.
  std::span<T> values;              ///< This rank's gradients, and afterwards the mean.
  Findings* findings;

  [[nodiscard]] double own_weight() const { return weights[static_cast<std::size_t>(channel.rank())]; }

  [[nodiscard]] Range own_share() const { return shares_of<T>(bucket, channel.size())[channel.rank()]; }

  /// Each element of the mean must be counted by exactly one rank.
  template <Real E>
  void count_in_norm(Range range, std::span<E> mean) const {
    if (!range.empty()) accumulate_squares(device, &findings->squares, read_only(range.of(mean)));
  }

  /// Calls `use(range, used)` on the longest runs in `range` of tensors that are all used, or all not.
  void for_runs(Range range, FunctionRef<void(Range, bool)> use) const {
    if (range.empty()) return;
    const auto before = [&](const Member& member) { return member.range.end <= range.begin; };
    auto member = std::partition_point(bucket.members.begin(), bucket.members.end(), before);
    const auto within = [&] { return member != bucket.members.end() && member->range.begin < range.end; };
    while (within()) {
      const bool used = round.used(member->slot);
      Range run = member->range;
      for (; within() && round.used(member->slot) == used; ++member) run.end = member->range.end;
      use(run.intersect(range), used);
    }
  }
};

/// Turns the ranks' buckets into their mean, and adds this rank's findings about it.
template <Real T, Device D>
class Exchange {
 public:
  virtual ~Exchange() = default;

  virtual void average(const Submission<T, D>& job) = 0;
};

/// Completes `values`, of which each rank holds its share.
inline void gather_shares(Channel& channel, View values, const Partition& shares) {
  channel.device().all_gather(values.bytes(), shares.times(size_of(values.type())));
}

/// Who holds the mean of a dense bucket after its exchange. All ranks hold that of a compressed one.
enum class Ownership : std::uint8_t {
  sharded,
  gathered,   ///< All do, with the bits that they would have if it were sharded.
  replicated  ///< All do, by the backend's best all-reduce.
};

/// Reduce-scatter, in which the ranks' weights are applied as the terms are added, and then all-gather,
/// unless each rank goes on with its own share. With m bytes, a rank sends m (N - 1) / N in each.
template <Real T, Device D>
void average_dense(const Submission<T, D>& job, Ownership ownership) {
  Collectives& collectives = job.channel.device();
  const std::span<std::byte> bytes = std::as_writable_bytes(job.values);
  const Partition shares = shares_of<T>(job.bucket, job.channel.size()).times(sizeof(T));
  const Range own = shares[job.channel.rank()];
  Reduction sum = reduction_of<T, Op::sum>();
  sum.weights = job.weights;
  if (job.channel.size() == 1) {
    convert<T>(job.device, job.values, job.values, static_cast<T>(job.own_weight()));
  } else if constexpr (std::same_as<D, Host>) {
    return collectives.reduce_scatter({bytes, shares, own.of(bytes), sum}, [&](Range window) {
      job.count_in_norm(job.own_share().window({window.begin / sizeof(T), window.end / sizeof(T)}),
                        job.values);
      if (ownership != Ownership::sharded)
        collectives.all_gather([&](int rank) { return shares[rank].window(window).of(bytes); });
    });
  } else if (ownership == Ownership::replicated) {
    collectives.all_reduce(bytes, sum);
  } else {
    collectives.reduce_scatter({bytes, shares, own.of(bytes), sum});
    if (ownership == Ownership::gathered) collectives.all_gather(bytes, shares);
  }
  job.count_in_norm(job.own_share(), job.values);
}

}  // namespace gradwire::detail
