#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>

#include "gradwire/step/exchange.hpp"

namespace gradwire::detail {

/// For codecs of fixed size: all-to-all, a sum in float by the owner of each share, an encoding of that mean,
/// and all-gather. With a message of m bytes, a rank sends 2 m (N - 1) / N. Each tile is encoded on its own,
/// and its mean stays in that code until the update.
template <class C, Real T, Device D>
class BlockExchange final : public Exchange<T, D> {
 public:
  explicit BlockExchange(C codec) : codec_(std::move(codec)) {}

  void submit(std::size_t index) override {
    codec_step_ = step->applied_steps;
    for (Task task = step->codec_task(index); !step->chunk(step->bucket(index), task.chunk).window.empty();
         ++task.chunk) {
      const std::size_t box = Job(*this, task).stride * static_cast<std::size_t>(step->ranks());
      ++step->unreported;
      step->channel->device().scheduler().submit(*this, task, 2 * box, box);
    }
  }

  bool operator()(Task& task) {
    const Job job(*this, task);
    const int self = step->rank();
    Collectives& collectives = step->channel->device();
    if (task.stage == 0) {
      if (!task.resumed()) encode_all(job);
      const auto sum_all = [&, this](ReadParts terms) {
        step->plan.for_each_tile(step->device, job.tiles(self),
                                 [&, this](D& worker, std::size_t tile) { sum(worker, job, terms, tile); });
      };
      if (!collectives.all_to_all(
              task, [&](int to) { return job.message(outbox, to, to); },
              [&](int from) { return job.message(inbox, from, self); }, sum_all))
        return false;
      --step->unreported;
      task.stage = 1;
    }
    if (!collectives.all_gather(
            task, [&](int rank) { return job.message(outbox, rank, rank); }, job.stride))
      return false;
    for_ranks([&, this](int rank) {
      step->plan.side_by_side(step->device, job.tiles(rank), [&, this](std::size_t tile) {
        step->means.stash(step->device, tile, job.code(rank, tile), false,
                          step->means.gradient_memory(step->tile(tile)));
      });
    });
    return true;
  }

  void expand(D& worker, std::size_t tile, std::span<float> values) const override {
    decode(worker, codec(), step->means[tile].values.bytes(), values);
  }

  void expand_code(D& worker, std::span<const std::byte> code, std::span<float> values) const override {
    decode(worker, codec_at(codec_, step->applied_steps), code, values);
  }

 private:
  using Exchange<T, D>::step;

  static constexpr int outbox = 0, inbox = 1;

  /// A task's chunk. Each of the two boxes in its room has a place for each rank, where the codes of the
  /// tiles of one rank's part follow each other.
  struct Job {
    const BlockExchange& exchange;
    const Task& task;
    const Bucket& bucket = exchange.step->bucket(task.item);
    Chunk chunk = exchange.step->chunk(bucket, task.chunk);
    std::size_t tile_bytes = round_up(exchange.codec().max_bytes(bucket.tile_length), sizeof(float));
    std::size_t stride = round_up(bytes_of(0), cache_line);

    Job(const BlockExchange& of, const Task& for_task) : exchange(of), task(for_task) {}

    [[nodiscard]] Range tiles(int part) const { return exchange.step->plan.tiles_in(bucket, chunk[part]); }

    [[nodiscard]] std::size_t bytes_of(int part) const {
      const std::size_t count = chunk[part].size(), rest = count % bucket.tile_length;
      return count / bucket.tile_length * tile_bytes + (rest > 0 ? exchange.codec().max_bytes(rest) : 0);
    }

    [[nodiscard]] std::span<std::byte> message(int box, int place, int part) const {
      return task.room.subspan(static_cast<std::size_t>(box * chunk.shares.parts + place) * stride,
                               bytes_of(part));
    }

    /// Where a tile's code lies in a message about its part.
    [[nodiscard]] Range code_in(int part, std::size_t tile) const {
      const Range range = exchange.step->tile(tile).range;
      const std::size_t first = range.within(chunk[part]).begin / bucket.tile_length * tile_bytes;
      return {first, first + exchange.codec().max_bytes(range.size())};
    }

    /// In the outbox, which first holds this rank's terms, and then the means.
    [[nodiscard]] std::span<std::byte> code(int part, std::size_t tile) const {
      return code_in(part, tile).of(message(outbox, part, part));
    }
  };

  [[nodiscard]] decltype(auto) codec() const { return codec_at(codec_, codec_step_); }

  void for_ranks(FunctionRef<void(int)> work) const {
    step->plan.side_by_side(step->device, {0, static_cast<std::size_t>(step->ranks())},
                            [&](std::size_t rank) { work(static_cast<int>(rank)); });
  }

  void encode_all(const Job& job) const {
    if (job.tile_bytes != codec().max_bytes(job.bucket.tile_length))
      step->device.zero(job.task.room);  // The padding travels.
    for_ranks([&, this](int rank) {
      if (rank == step->rank()) return;
      step->plan.for_each_tile(step->device, job.tiles(rank), [&, this](D& worker, std::size_t tile) {
        encode_term(worker, job, rank, tile);
      });
    });
  }

  void encode_term(D& worker, const Job& job, int owner, std::size_t tile) const {
    const Feedback& feedback = step->feedback[job.task.item];
    const Range range = step->tile(tile).range;
    const std::span<std::byte> code = job.code(owner, tile);
    const std::uint64_t seed = derive(step->seed_of(job.task.item), tile);
    const auto room = worker.template scratch<float>(feedback.residual.enabled() ? 0 : range.size());
    const WeighedValues simple = step->formula_of(job.task.item, range);
    if (simple.residual.empty() && encode_in_one_pass(worker, simple, code, seed)) return;
    const std::span<float> input =
        feedback.residual.enabled() ? range.of(feedback.residual.next()) : room.span();
    step->load(worker, job.task.item, range, input, step->votes.findings(tile));
    encode(worker, input, code, seed);
    feedback.subtract(worker, codec(), code, range);
  }

  /// The owner adds its own term as it is. With feedback, it keeps what the encoding of the mean drops: N
  /// times over, since it does so for all.
  void sum(D& worker, const Job& job, ReadParts terms, std::size_t tile) const {
    const int self = step->rank();
    const auto ranks = static_cast<float>(step->ranks());
    const Range range = step->tile(tile).range;
    const std::span<std::byte> code = job.code(self, tile);
    const std::uint64_t seed = derive(step->seed_of(job.task.item), tile);
    const auto room = worker.template scratch<float>(range.size());
    const std::span<float> mean = room.span();
    Findings* const findings = step->votes.findings(tile);
    const WeighedValues simple = step->formula_of(job.task.item, range);
    if (simple.residual.empty() && !simple.gradient.empty()) {
      convert<float>(worker, simple.gradient, mean, simple.factor / ranks);
    } else {
      step->load(worker, job.task.item, range, mean, findings);
      convert<float>(worker, mean, mean, 1 / ranks);
    }
    if constexpr (std::same_as<D, Host>) {
      if (tile + 1 < job.bucket.tiles.end)
        worker.read_ahead().arrays = {
            std::as_bytes(step->formula_of(job.task.item, step->tile(tile + 1).range).gradient)};
    }
    for (int rank = 0; rank < step->ranks(); ++rank) {
      if (rank != self) codec().decode_add(worker, job.code_in(self, tile).of(terms(rank)), 1 / ranks, mean);
    }
    if (!encode_in_one_pass(worker, {mean}, code, seed)) {
      weigh(worker, mean, 1, {}, mean, &findings->faults);
      encode(worker, mean, code, seed);
    }
    if (const Carry& residual = step->feedback[job.task.item].residual; residual.enabled()) {
      codec().decode_add(worker, code, -1, mean);
      weigh(worker, mean, ranks, {}, range.of(residual.next()), &findings->faults);
    }
    decode(worker, codec(), code, mean);
    step->count_in_norm(worker, job.bucket, range, mean, &findings->squares);
  }

  bool encode_in_one_pass(D& worker, const WeighedValues& values, std::span<std::byte> code,
                          std::uint64_t seed) const {
    const FlushToZero guard;
    return !values.gradient.empty() &&
           encode_weighed(worker, codec(), values.gradient, values.factor, code, seed);
  }

  void encode(D& worker, std::span<const float> values, std::span<std::byte> code, std::uint64_t seed) const {
    checked_length(step->codec, values.size(), codec().encode(worker, values, code, seed), code.size());
  }

  C codec_;
  std::int64_t codec_step_ = 0;  ///< Of the means that are kept.
};

}  // namespace gradwire::detail
