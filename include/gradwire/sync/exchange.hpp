#pragma once

#include <cstdint>
#include <span>

#include "gradwire/compress/feedback.hpp"
#include "gradwire/sync/round.hpp"

namespace gradwire::detail {

/// One bucket of one step.
template <Real T, Device D>
struct Submission {
  Channel& channel;
  D& device;
  const Round& round;
  const Bucket& bucket;
  const Feedback& feedback;
  std::uint64_t seed;  ///< Differs by rank, step and bucket.
  std::span<T> mean;   ///< For the result. It may be the memory of the bucket's only gradient.
  double* faults;      ///< Counts, in the device's memory, what is not finite and might not show in the mean.
};

/// Turns the ranks' buckets into their mean.
template <Real T, Device D>
class Exchange {
 public:
  virtual ~Exchange() = default;

  virtual void average(const Submission<T, D>& job) = 0;
};

/// Each rank's share of a bucket. It sums that share in the dense exchange, and takes its norm in all.
template <Real T>
Partition shares_of(const Bucket& bucket, int ranks) {
  return {bucket.count, ranks, cache_line / sizeof(T)};
}

/// Completes `values`, of which each rank holds its share.
inline void gather_shares(Channel& channel, View values, const Partition& shares) {
  channel.device().all_gather(values.bytes(), shares.times(size_of(values.type())));
}

/// Reduce-scatter, in which the ranks' weights are applied as the terms are added, and then all-gather,
/// unless each rank goes on with its own share. With m bytes, a rank sends m (N - 1) / N in each.
template <Real T, Device D>
class DenseExchange final : public Exchange<T, D> {
 public:
  explicit DenseExchange(bool sharded) : sharded_(sharded) {}

  void average(const Submission<T, D>& job) override {
    for (const Member& member : job.bucket.members) {
      const View gradient = job.round.gradient(member.slot);
      const std::span<T> place = member.range.of(job.mean);
      gradient.empty() ? job.device.zero(std::as_writable_bytes(place)) : widen(job.device, gradient, place);
    }
    Channel& channel = job.channel;
    if (channel.size() == 1)
      return convert<T>(job.device, job.mean, job.mean, static_cast<T>(job.round.weights()[0]));
    Reduction sum = reduction_of<T, Op::sum>();
    sum.weights = job.round.weights();
    if (!sharded_) return channel.device().all_reduce(std::as_writable_bytes(job.mean), sum);
    const Partition shares = shares_of<T>(job.bucket, channel.size());
    channel.device().reduce_scatter({std::as_bytes(job.mean), shares.times(sizeof(T)),
                                     std::as_writable_bytes(shares[channel.rank()].of(job.mean)), sum});
  }

 private:
  bool sharded_;
};

}  // namespace gradwire::detail
