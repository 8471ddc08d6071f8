#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "gradwire/step/exchange.hpp"
#include "gradwire/step/replica_check.hpp"
#include "gradwire/step/rolling_checksum.hpp"

namespace gradwire::detail {

/// The ways in which a pipeline's steps find out that the ranks' weights differ: by checksums that ride with
/// the vote, and now and then by a comparison of all tensors.
template <Real T, Device D>
class WeightChecks {
 public:
  /// A rank that `is_alone` for good needs no checksums.
  GRADWIRE_COLD WeightChecks(StepContext<T, D>& step, const SyncOptions& options, bool is_alone)
      : step_(&step), check_every_(options.check_every) {
    if (!options.check_weights || is_alone) return;
    checksum_.emplace(step.device, tensors());
    if (step.sharded()) shard_checksum_ = checksum_of_shards(step.device, tensors(), step.plan.buckets());
  }

  /// Once in each step, before its vote.
  void compare_if_due(Channel& channel, const AnyParameters& parameters) {
    if (step_->ranks_change) {
      calls_ = step_->applied_steps;  // Newcomers have made fewer calls.
      if (checksum_) checksum_->set_turn(calls_);
    }
    if (check_every_ > 0 && calls_++ % check_every_ == 0) require_same_weights(channel, parameters);
  }

  /// Adds this step's checksums to a `total` in the device's memory.
  void add_to(double* total) {
    step_->device.side_by_side(checksum_ ? (checks_shards() ? 2 : 1) : 0, [&, this](std::size_t which) {
      (which == 0 ? checksum_ : shard_checksum_)->add_next(step_->device, tensors(), total);
    });
  }

  /// All ranks call this together, once a verdict has shown that the checksums differ.
  void report(Channel& channel) {
    checksum_->report(channel, step_->device, tensors());
    if (checks_shards()) shard_checksum_->report(channel, step_->device, tensors());
  }

 private:
  [[nodiscard]] std::span<const Tensor> tensors() const { return step_->table.parameters(); }
  [[nodiscard]] bool checks_shards() const { return shard_checksum_ && step_->sharded(); }

  StepContext<T, D>* step_;
  std::int64_t check_every_, calls_ = 0;
  std::optional<RollingChecksum<D>> checksum_, shard_checksum_;
};

}  // namespace gradwire::detail
