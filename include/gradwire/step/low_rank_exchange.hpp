#pragma once

#include <algorithm>
#include <cstddef>
#include <span>

#include "gradwire/compress/power_sgd.hpp"
#include "gradwire/step/compressed_exchange.hpp"

namespace gradwire::detail {

/// For `PowerSgd`. With M a rank's matrix and Q the basis from the last step, P = orth(mean M orth(Q)), the
/// next Q = mean M' P, and the mean is P Q'. Each mean is one all-reduce for the whole bucket.
template <Real T, Device D>
class LowRankExchange final : public CompressedExchange<T, D> {
 public:
  explicit LowRankExchange(LowRank codec) : codec_(codec) {}

 private:
  using Job = Submission<T, D>;

  void average_into(const Job& job, std::span<float> mean) override {
    if (job.step < codec_.dense_steps) return average_whole(job, mean);
    const std::span<float> input = this->input_of(job, mean);
    const std::span<float> rights = job.feedback.basis.next();
    std::size_t rows = 0;
    for (const Member& member : job.bucket.members) rows += matrix_of(job.tensors[member.slot]).rows;
    const auto lefts = job.device.template scratch<float>(rows * codec_.rank);
    const auto for_matrices = [&](std::span<float> values, FunctionRef<void(const Member&, Factored)> use) {
      Factored m{nullptr, lefts.span().data(), rights.data(), 0, 0, codec_.rank, 0};
      for (const Member& member : job.bucket.members) {
        const MatrixShape shape = matrix_of(job.tensors[member.slot]);
        m = {member.range.of(values).data(),
             m.left + m.rows * m.rank,
             m.right + m.columns * m.rank,
             shape.rows,
             shape.columns,
             m.rank,
             shape.rows};
        use(member, m);
      }
    };

    convert<float>(job.device, job.feedback.basis.current(), rights);
    for_matrices(input, [&](const Member& member, Factored m) {
      job.device.orthonormalize(m.right, m.rank, m.columns);
      for_tiles(member, m, [&](Range range, Factored tile) {
        this->load(job, range, input);
        job.device.find_left(tile);
      });
    });
    average_over_ranks(job, lefts.span());
    for_matrices(input, [&](const Member& /*member*/, Factored m) {
      job.device.orthonormalize(m.left, m.rank, m.rows);
      job.device.find_right(m);
    });
    average_over_ranks(job, rights);
    for_matrices(mean, [&](const Member& member, Factored m) {
      for_tiles(member, m, [&](Range range, Factored tile) {
        job.device.expand(tile);
        settle(job, range, mean);
      });
      const auto first = static_cast<std::size_t>(m.right - rights.data());
      if (!job.round.used(member.slot))
        job.feedback.basis.keep(job.device, {first, first + m.columns * m.rank});
    });
    level_residuals(job, lefts.span().size() + rights.size());
  }

  /// Only the mean of the ranks' residuals is ever delivered. Where ranks' gradients differ in the same way
  /// at every step, the residuals drift apart, and their mean loses its precision. So now and then all ranks
  /// take that mean, which adds a thirty-second to the `sent` values of each step.
  static void level_residuals(const Job& job, std::size_t sent) {
    const std::span<float> residual = job.feedback.residual.next();
    const auto period = static_cast<std::int64_t>(32 * residual.size() / sent);
    if (period > 0 && (job.step + 1) % period == 0) average_over_ranks(job, residual);
  }

  /// Cuts a matrix into rows that stay in the cache from one pass to the next.
  static void for_tiles(const Member& member, const Factored& m, FunctionRef<void(Range, Factored)> use) {
    const std::size_t rows = ceil_div(D::chunk_length / 8, m.columns);
    for (std::size_t first = 0; first < m.rows; first += rows) {
      Factored tile = m;
      tile.matrix = m.row(first);
      tile.left += first;
      tile.rows = std::min(rows, m.rows - first);
      use(member.range.window({first * m.columns, (first + tile.rows) * m.columns}), tile);
    }
  }

  static void average_over_ranks(const Job& job, std::span<float> values) {
    job.channel.device().all_reduce(std::as_writable_bytes(values), reduction_of<float, Op::mean>());
  }

  /// The residual is what the mean lacks of this rank's input.
  static void settle(const Job& job, Range range, std::span<float> mean) {
    job.count_in_norm(job.own_share().intersect(range), mean);
    if (!job.feedback.residual.enabled()) return;
    const std::span<float> input = range.of(job.feedback.residual.next());
    weigh(job.device, range.of(mean), -1, input, input, &job.findings->faults);
  }

  void average_whole(const Job& job, std::span<float> mean) const {
    const Feedback& feedback = job.feedback;
    this->load(job, {0, mean.size()}, mean);
    average_over_ranks(job, mean);
    job.count_in_norm(job.own_share(), mean);
    job.device.zero(std::as_writable_bytes(feedback.residual.next()));
    feedback.basis.keep(job.device, {0, feedback.basis.current().size()});
  }

  LowRank codec_;
};

}  // namespace gradwire::detail
