#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <span>
#include <utility>

#include "gradwire/step/compressed_exchange.hpp"

namespace gradwire::detail {

/// For codecs of fixed size: all-to-all, a sum in float by the owner of each part, a second encoding, and
/// all-gather. With a message of m bytes, a rank sends 2 m (N - 1) / N.
template <Real T, Device D>
class BlockExchange final : public CompressedExchange<T, D> {
 public:
  explicit BlockExchange(BasicAnyCodec<D> codec) : codec_(std::move(codec)) {}

 private:
  using Job = Submission<T, D>;

  /// Over a network, so many chunks pass between one stage of a chunk and its next. The codec works on those
  /// while the messages travel. Through shared memory there is no lag, and a chunk stays in the cache.
  static constexpr std::size_t network_lag = 2;

  /// A chunk on its way. Each of its two boxes has a place for each rank.
  struct Chunk {
    std::size_t first = 0;  ///< In its bucket.
    Partition parts;
    std::span<float> input;  ///< With feedback it ends as the residual; without, it is `mean` itself.
    std::span<float> mean;
    std::span<std::byte> outbox, inbox;
    std::uint64_t seed = 0;
    Ticket ticket = 0;
  };

  void average_into(const Job& job, std::span<float> mean) override {
    const int ranks = job.channel.size();
    const std::size_t block = codec_.traits().block;
    const std::size_t length = round_up(chunk_length_among<D>(static_cast<std::size_t>(ranks)), block);
    const std::size_t count = ceil_div(mean.size(), length);
    const std::size_t lag = job.channel.device().group().reach() == Reach::network ? network_lag : 0;
    const std::size_t in_flight = std::min(count, 2 * lag + 1);
    const Partition longest{std::min(length, mean.size()), ranks, block};
    const std::size_t box =
        round_up(codec_.max_bytes(longest.longest()), cache_line) * static_cast<std::size_t>(ranks);
    const auto boxes = job.device.template scratch<std::byte>(2 * box * in_flight);

    for (std::size_t turn = 0; turn < count + 2 * lag; ++turn) {
      if (turn < count) {
        const Range range = Range{0, mean.size()}.chunk(turn, length);
        const std::span<std::byte> room = boxes.span().subspan(turn % in_flight * 2 * box, 2 * box);
        const std::span<float> input = this->input_of(job, mean);
        this->load(job, range, input);
        chunks_[turn % in_flight] = Chunk{
            range.begin,    {range.size(), ranks, block}, range.of(input), range.of(mean), room.first(box),
            room.last(box), derive(job.seed, turn)};
        scatter(job, chunks_[turn % in_flight]);
      }
      if (turn >= lag && turn - lag < count) reduce(job, chunks_[(turn - lag) % in_flight]);
      if (turn >= 2 * lag) unpack(job, chunks_[(turn - 2 * lag) % in_flight]);
    }
  }

  /// The message in a box's `place`, which is about one rank's `part` of the chunk.
  [[nodiscard]] std::span<std::byte> message(const Chunk& chunk, std::span<std::byte> box, int place,
                                             int part) const {
    const std::size_t stride = box.size() / static_cast<std::size_t>(chunk.parts.parts);
    const std::size_t bytes = chunk.parts[part].empty() ? 0 : codec_.max_bytes(chunk.parts[part].size());
    return box.subspan(static_cast<std::size_t>(place) * stride, bytes);
  }

  /// `sums` becomes `factor` times the sum of the decoded messages, in their order.
  void decode_sum(const Job& job, int count, ReadParts messages, float factor, std::span<float> sums) const {
    if (sums.empty()) return;
    job.device.zero(std::as_writable_bytes(sums));
    for (int i = 0; i < count; ++i) codec_.decode_add(job.device, messages(i), factor, sums);
  }

  void scatter(const Job& job, Chunk& chunk) const {
    const int self = job.channel.rank();
    for (int rank = 0; rank < job.channel.size() && !chunk.parts[rank].empty(); ++rank) {
      this->encode_leaving_rest(job, codec_, chunk.parts[rank].of(chunk.input),
                                message(chunk, rank == self ? chunk.inbox : chunk.outbox, rank, rank),
                                derive(chunk.seed, rank));
    }
    chunk.ticket = job.channel.device().start_all_to_all(
        [&](int to) { return message(chunk, chunk.outbox, to, to); },
        [&](int from) { return message(chunk, chunk.inbox, from, self); });
  }

  /// With feedback, the owner keeps what the second encoding drops: N times over, since it does so for all.
  void reduce(const Job& job, Chunk& chunk) const {
    const int self = job.channel.rank();
    const auto ranks = static_cast<float>(job.channel.size());
    job.channel.device().finish(chunk.ticket);
    if (const std::span<float> own = chunk.parts[self].of(chunk.mean); !own.empty()) {
      const auto from = [&](int rank) { return message(chunk, chunk.inbox, rank, self); };
      decode_sum(job, job.channel.size(), from, 1 / ranks, own);
      weigh(job.device, own, 1, {}, own, &job.findings->faults);  // The sum may have overflowed.
      this->encode_leaving_rest(job, codec_, own, from(self), derive(chunk.seed, job.channel.size()));
      const std::span<float> residual = chunk.parts[self].of(chunk.input);
      if (job.feedback.residual.enabled())
        weigh(job.device, own, ranks, residual, residual, &job.findings->faults);
    }
    chunk.ticket = job.channel.device().start_all_gather(
        [&](int rank) { return message(chunk, chunk.inbox, rank, rank); });
  }

  void unpack(const Job& job, const Chunk& chunk) const {
    job.channel.device().finish(chunk.ticket);
    for (int rank = 0; rank < job.channel.size(); ++rank) {
      const auto only = [&](int /*first*/) { return message(chunk, chunk.inbox, rank, rank); };
      decode_sum(job, 1, only, 1, chunk.parts[rank].of(chunk.mean));
    }
    // A codec need not keep zeros, and what it makes of an unused tensor's is not delivered.
    const Range own = chunk.parts[job.channel.rank()];
    job.for_runs({chunk.first + own.begin, chunk.first + own.end}, [&](Range run, bool used) {
      if (used) job.count_in_norm({run.begin - chunk.first, run.end - chunk.first}, chunk.mean);
    });
  }

  BasicAnyCodec<D> codec_;
  std::array<Chunk, 2 * network_lag + 1> chunks_{};
};

}  // namespace gradwire::detail
