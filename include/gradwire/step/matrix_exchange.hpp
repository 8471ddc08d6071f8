#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "gradwire/step/exchange.hpp"

namespace gradwire::detail {

/// For a `MatrixCodec`. Each round is one all-reduce of the factors of a whole bucket, and the mean stays in
/// those factors until the update. A rank's residual is what the mean lacks of its input.
template <class C, Real T, Device D>
class MatrixExchange final : public Exchange<T, D> {
 public:
  explicit MatrixExchange(C codec) : codec_(std::move(codec)) {}

  [[nodiscard]] std::size_t factor_length(const Tensor& tensor, std::size_t round) const override {
    return codec_.factor_length(matrix_of(tensor), round);
  }

  GRADWIRE_COLD void attach(StepContext<T, D>& context) override {
    step = &context;
    arrays_.clear();
    factors_.resize(step->table.parameters().size());
    for (const Bucket& bucket : step->plan.buckets()) {
      std::array<Buffer<float>, most_rounds>& arrays = arrays_.emplace_back();
      for (std::size_t round = 0; round + 1 < rounds() && bucket.compressed; ++round) {
        std::size_t length = 0;
        for (const Member& member : bucket.members) length += factor_length(step->tensor(member.slot), round);
        arrays[round] = step->device.template allocate<float>(length);
      }
    }
  }

  void submit(std::size_t index) override {
    const Collectives& collectives = step->channel->device();
    std::size_t bytes = is_dense_step() ? step->bucket(index).count * sizeof(float) : 0;
    for (std::size_t round = 0; round < rounds(); ++round)
      bytes = std::max(bytes, array(index, round).size_bytes());
    const std::size_t room = round_up(is_dense_step() ? bytes : 0, cache_line) +
                             std::max(collectives.room_to_reduce(bytes, mean_), 8 * short_message_bytes);
    step->channel->device().scheduler().submit(*this, step->codec_task(index), room, 2 * bytes);
  }

  bool operator()(Task& task) {
    if (is_dense_step()) return average_whole(task);
    for (; static_cast<std::size_t>(task.stage) < rounds(); ++task.stage) {
      const auto round = static_cast<std::size_t>(task.stage);
      if (!task.resumed()) find_factors(task.item, round);
      if (!step->channel->device().all_reduce(task, std::as_writable_bytes(array(task.item, round)), mean_,
                                              task.room))
        return false;
    }
    const Bucket& bucket = step->bucket(task.item);
    const Carry& residual = step->feedback[task.item].residual;
    step->plan.for_each_tile(step->device, bucket.tiles, [&, this](D& worker, std::size_t tile) {
      const Range range = step->tile(tile).range;
      const auto mean = worker.template scratch<float>(range.size());
      Findings* const findings = step->votes.findings(tile);
      step->means[tile] = {};
      expand(worker, tile, mean.span());
      step->count_in_norm(worker, bucket, range, mean.span(), &findings->common_squares);
      if (residual.enabled())
        weigh(worker, mean.span(), -1, range.of(residual.next()), range.of(residual.next()),
              &findings->faults);
    });
    return true;
  }

  /// Only the mean of the ranks' residuals is ever delivered. Where ranks' gradients differ in the same way
  /// at every step, the residuals drift apart, and their mean loses its precision. So now and then all ranks
  /// take that mean, which adds a thirty-second to what the steps between have sent.
  [[nodiscard]] bool conclude() override {
    bool may_have_overflowed = has_huge_mean();
    for (std::size_t index = 0; index < arrays_.size() && !is_dense_step(); ++index) {
      const std::span<float> residual = step->feedback[index].residual.next();
      if (residual.empty() || !step->agreement.uses_any(step->bucket(index))) continue;
      std::size_t sent = 0;
      for (std::size_t round = 0; round < rounds(); ++round) sent += array(index, round).size();
      const auto period = static_cast<std::int64_t>(32 * residual.size() / sent);
      if (period == 0 || (step->applied_steps + 1) % period != 0) continue;
      step->channel->device().all_reduce(std::as_writable_bytes(residual), mean_);
      weigh(step->device, residual, 1, {}, residual,
            &step->votes.findings(step->bucket(index).tiles.begin)->faults);
      may_have_overflowed = true;
    }
    return may_have_overflowed;
  }

  void expand(D& worker, std::size_t tile, std::span<float> values) const override {
    step->bucket(step->tile(tile).bucket)
        .for_members(step->tile(tile).range, [&, this](const Member& member, Range run) {
          const MatrixShape shape = matrix_of(step->tensor(member.slot));
          codec_.expand(worker, shape, factors_of(member), run.within(member.range).begin / shape.columns,
                        values);
        });
  }

 private:
  using Exchange<T, D>::step;

  [[nodiscard]] std::size_t rounds() const { return step->codec.rounds; }
  [[nodiscard]] bool is_dense_step() const { return step->applied_steps < step->codec.dense_steps; }
  [[nodiscard]] Factors factors_of(const Member& member) const {
    return std::span(factors_[member.slot]).first(rounds());
  }

  /// A finite input less the mean overflows only where the mean is 2^103 or more, which is half a unit in the
  /// last place of the largest float. A GPU's vote comes after that subtraction in any case.
  [[nodiscard]] bool has_huge_mean() const {
    return VoteCounter<D>::votes_early && step->votes.common_squares() >= 0x1p205;
  }

  /// One round's factors of all matrices of a bucket. The last are carried to the next step.
  [[nodiscard]] std::span<float> array(std::size_t index, std::size_t round) const {
    return round + 1 == rounds() ? step->feedback[index].basis.next() : arrays_[index][round].span();
  }

  void load(std::size_t index, Range range, std::span<float> out) const {
    step->plan.for_each_tile(
        step->device, step->plan.tiles_in(step->bucket(index), range), [&](D& worker, std::size_t tile) {
          const Range run = step->tile(tile).range;
          step->load(worker, index, run, run.within(range).of(out), step->votes.findings(tile));
        });
  }

  /// With feedback a matrix waits in the next residual from round to round. Without, it is loaded again.
  void find_factors(std::size_t index, std::size_t round) {
    const Feedback& feedback = step->feedback[index];
    if (round == 0) feedback.basis.keep(step->device, {0, feedback.basis.current().size()});
    std::array<std::size_t, most_rounds> offsets{};
    const std::vector<Member>& members = step->bucket(index).members;
    step->plan.side_by_side(step->device, {0, members.size()}, [&, this](std::size_t number) {
      const Member& member = members[number];
      const Tensor& tensor = step->tensor(member.slot);
      for (std::size_t each = 0; each < rounds(); ++each) {
        factors_[member.slot][each] = array(index, each).subspan(offsets[each], factor_length(tensor, each));
        offsets[each] += factor_length(tensor, each);
      }
      const bool waits = feedback.residual.enabled();
      const auto room = step->device.template scratch<float>(waits ? 0 : member.range.size());
      const std::span<float> matrix = waits ? member.range.of(feedback.residual.next()) : room.span();
      if (round == 0 || !waits) load(index, member.range, matrix);
      codec_.find_factor(step->device, matrix_of(tensor), round, matrix, factors_of(member));
    });
  }

  bool average_whole(Task& task) const {
    const Bucket& bucket = step->bucket(task.item);
    const Feedback& feedback = step->feedback[task.item];
    const std::span<float> mean = elements_in<float>(task.room).first(bucket.count);
    if (!task.resumed()) load(task.item, {0, bucket.count}, mean);
    if (!step->channel->device().all_reduce(task, std::as_writable_bytes(mean), mean_,
                                            task.room.subspan(round_up(mean.size_bytes(), cache_line))))
      return false;
    step->keep_common(bucket, mean);
    step->device.zero(std::as_writable_bytes(feedback.residual.next()));
    feedback.basis.keep(step->device, {0, feedback.basis.current().size()});
    return true;
  }

  C codec_;
  Reduction mean_ = reduction_of<float, Op::mean>();
  std::vector<std::array<Buffer<float>, most_rounds>> arrays_;      ///< By bucket and round.
  std::vector<std::array<std::span<float>, most_rounds>> factors_;  ///< By slot and round.
};

}  // namespace gradwire::detail
