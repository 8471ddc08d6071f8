#pragma once

#include <algorithm>
#include <cstddef>
#include <span>

#include "gradwire/sync/compressed_exchange.hpp"

namespace gradwire::detail {

/// For codecs of fixed size: all-to-all, a sum in float by the owner of each part, a second encoding, and
/// all-gather. With a message of m bytes, a rank sends 2 m (N - 1) / N.
template <Real T, Device D>
class BlockExchange final : public CompressedExchange<T, D> {
 public:
  using CompressedExchange<T, D>::CompressedExchange;

 private:
  /// On the host, a chunk stays in the cache from its first encoding to its last decoding.
  void average_into(const Submission<T, D>& job, std::span<float> mean) override {
    const auto ranks = static_cast<std::size_t>(job.channel.size());
    const std::size_t length =
        round_up(std::max(D::chunk_length, ranks * (32 << 10)), this->codec().traits().block);
    for (std::size_t i = 0; i * length < mean.size(); ++i) {
      const Range chunk = Range{0, mean.size()}.chunk(i, length);
      const std::span<float> values = this->values_of(job, mean);
      this->load(job, chunk, values);
      average_chunk(job, chunk.of(values), chunk.of(mean), derive(job.seed, i));
    }
  }

  /// `values` is this rank's input. With feedback it ends as the residual; without, it is `mean` itself.
  void average_chunk(const Submission<T, D>& job, std::span<float> values, std::span<float> mean,
                     std::uint64_t seed) const {
    const BasicAnyCodec<D>& codec = this->codec();
    const int ranks = job.channel.size();
    const int self = job.channel.rank();
    const Partition parts{values.size(), ranks, codec.traits().block};
    const std::size_t stride = round_up(codec.max_bytes(parts.longest()), cache_line);
    const auto outbox = job.device.template scratch<std::byte>(stride * static_cast<std::size_t>(ranks));
    const auto inbox = job.device.template scratch<std::byte>(stride * static_cast<std::size_t>(ranks));
    // A box has a place for each peer. The message in it is about one rank's part of the chunk.
    const auto message = [&](const auto& box, int place, int part) {
      const std::size_t bytes = parts[part].empty() ? 0 : codec.max_bytes(parts[part].size());
      return box.span().subspan(static_cast<std::size_t>(place) * stride, bytes);
    };

    for (int rank = 0; rank < ranks && !parts[rank].empty(); ++rank) {
      this->encode_leaving_rest(job, parts[rank].of(values),
                                message(rank == self ? inbox : outbox, rank, rank), derive(seed, rank));
    }
    job.channel.device().all_to_all([&](int to) { return message(outbox, to, to); },
                                    [&](int from) { return message(inbox, from, self); });

    if (const std::span<float> own = parts[self].of(mean); !own.empty()) {
      job.device.zero(std::as_writable_bytes(own));
      for (int rank = 0; rank < ranks; ++rank) {
        codec.decode_add(job.device, message(inbox, rank, self), 1.0f / static_cast<float>(ranks), own);
      }
      encode_mean(job, own, parts[self].of(values), message(inbox, self, self), derive(seed, ranks));
    }
    job.channel.device().all_gather([&](int rank) { return message(inbox, rank, rank); });

    for (int rank = 0; rank < ranks && !parts[rank].empty(); ++rank) {
      job.device.zero(std::as_writable_bytes(parts[rank].of(mean)));
      codec.decode_add(job.device, message(inbox, rank, rank), 1, parts[rank].of(mean));
    }
  }

  /// With feedback, the owner keeps what the second encoding drops: N times over, since it does so for all.
  void encode_mean(const Submission<T, D>& job, std::span<float> mean, std::span<float> residual,
                   std::span<std::byte> message, std::uint64_t seed) const {
    weigh<float>(job.device, mean, 1, {}, mean, job.faults);  // The sum may have overflowed.
    this->encode_leaving_rest(job, mean, message, seed);
    if (job.feedback.enabled())
      weigh<float>(job.device, mean, static_cast<float>(job.channel.size()), residual, residual, job.faults);
  }
};

}  // namespace gradwire::detail
