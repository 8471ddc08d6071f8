#pragma once

// What a sync's buckets remember from step to step: residuals, velocities, and the factors of a
// `MatrixCodec`.

#include <cstddef>
#include <span>
#include <string_view>
#include <vector>

#include "gradwire/core/state.hpp"
#include "gradwire/step/exchange.hpp"
#include "gradwire/step/setup.hpp"

namespace gradwire::detail {

/// Calls `use(member, basis)` on a bucket's tensors, with the range that each has of the bucket's basis.
/// Returns the length of that basis.
template <Real T, Device D>
std::size_t for_bases(const StepContext<T, D>& step, const Bucket& bucket,
                      FunctionRef<void(const Member&, Range)> use) {
  Range basis;
  for (const Member& member : bucket.members) {
    basis.begin = basis.end;
    if (bucket.compressed && step.codec.rounds > 0)
      basis.end += step.codec_exchange->factor_length(step.tensor(member.slot), step.codec.rounds - 1);
    use(member, basis);
  }
  return basis.end;
}

/// Under momentum correction dense buckets have a velocity too, so that all gradients mean the same.
/// `compresses` says whether any tensor of the model is compressed, of which the step may have only a share.
template <Real T, Device D>
GRADWIRE_COLD void provide_feedback(StepContext<T, D>& step, const SyncOptions& options, bool compresses) {
  step.has_feedback = step.codec.correction || (compresses && options.feedback.value_or(step.codec.feedback));
  if (step.has_feedback) step.inflow_limit = InflowLimit(options.clip_norm);
  step.feedback = std::vector<Feedback>(step.plan.buckets().size());
  for (std::size_t index = 0; index < step.feedback.size(); ++index) {
    const Bucket& bucket = step.bucket(index);
    Feedback& feedback = step.feedback[index];
    feedback.correction = step.codec.correction.value_or(feedback.correction);
    feedback.residual_decay = options.residual_decay;
    if (bucket.compressed) step.note_lag(bucket, 0);
    if (step.codec.correction) feedback.velocity = Carry(step.device, bucket.count);
    if (bucket.compressed && options.feedback.value_or(step.codec.feedback))
      feedback.residual = Carry(step.device, bucket.count);
    if (const std::size_t length = for_bases(step, bucket, [](const Member& /*member*/, Range /*basis*/) {});
        length > 0)
      feedback.basis = Carry(step.device, length);
  }
}

/// The step has been applied.
template <Real T, Device D>
void commit_feedback(StepContext<T, D>& step, const Verdict& verdict) {
  for (std::size_t index = 0; index < step.feedback.size() && step.codec_exchange; ++index) {
    if (!step.agreement.uses_any(step.bucket(index))) continue;
    Feedback& feedback = step.feedback[index];
    for_bases(step, step.bucket(index), [&](const Member& member, Range basis) {
      if (step.agreement.used(member.slot)) return;
      feedback.hold_back(step.device, member.range);
      feedback.basis.keep(step.device, basis);
    });
    feedback.commit(step.device, verdict.admitted);
    step.bucket(index).for_members(step.device, {0, step.bucket(index).count},
                                   [&](const Member& member, Range run) {
                                     if (step.agreement.used(member.slot)) feedback.decay(step.device, run);
                                   });
  }
  step.inflow_limit.follow(verdict.inflow);
}

template <Real T, Device D>
GRADWIRE_COLD void visit_feedback(StepContext<T, D>& step, StateVisitor visit) {
  if (step.has_feedback) step.inflow_limit.visit_state(visit, Spread::same);
  for (std::size_t index = 0; index < step.feedback.size(); ++index) {
    const Feedback& feedback = step.feedback[index];
    for_bases(step, step.bucket(index), [&](const Member& member, Range basis) {
      const auto show = [&](std::string_view name, const Carry& carry, Range range, Spread spread) {
        if (carry.enabled())
          visit({step.tensor(member.slot).name, name, 0, range.of(carry.current()), true, spread});
      };
      show("residual", feedback.residual, member.range, Spread::averaged);
      show("velocity", feedback.velocity, member.range, Spread::averaged);
      show("basis", feedback.basis, basis, Spread::same);
    });
  }
}

}  // namespace gradwire::detail
