#pragma once

#include <array>
#include <cstddef>

#include "gradwire/comm/backend.hpp"
#include "gradwire/train/reports.hpp"

namespace gradwire::detail {

/// One step's figures over all ranks.
struct StepMeans {
  double loss, grad_norm;
  double bytes_sent;  ///< Since the run's first step.
  int ranks;
  bool is_writer;  ///< This is rank 0. In a swarm, see `StepSum::is_oldest`.
};

/// All ranks call this together. It costs one flight, and does not wait for an
/// average that is under way.
inline StepMeans means_over_ranks(AnyBackend& world, const StepReport& report, const Totals& totals) {
  using Sums = std::array<double, 4>;
  const auto count = static_cast<double>(report.count);
  Sums sums{count, report.loss * count, count > 0 ? report.result.grad_norm * count : 0, totals.bytes_sent};
  StepSum found{world.size(), world.rank() == 0};
  if (world.swarm()) {
    found = world.swarm()->sum_over_members(report.step, sums);
  } else {
    Channel& channel = world.channel();
    channel.run("log", [&] { channel.meet(Call("log"), sums); });
    sums = {};
    for (int rank = 0; rank < world.size(); ++rank) {
      const auto more = channel.note_of<Sums>(rank);
      for (std::size_t i = 0; i < sums.size(); ++i) sums[i] += more[i];
    }
  }
  return {sums[1] / sums[0], sums[2] / sums[0], sums[3] / found.members, found.members, found.is_oldest};
}

}  // namespace gradwire::detail
