#pragma once

#include <cstddef>
#include <cstdint>

#include "gradwire/sync/pipeline.hpp"

namespace gradwire {

/// Averages gradients over ranks, for a trainer that keeps its own loop and optimizer.
template <Backend B, class C = Dense, Real T = float, Device D = Host>
  requires Codec<C, D>
class GradientSync {
 public:
  /// All ranks call this together. It copies rank 0's weights and buffers to all. `world` and `parameters`
  /// must outlive it.
  GradientSync(B& world, Parameters<T, D>& parameters, const C& codec = {}, const SyncOptions& options = {})
      : world_(&world),
        pipeline_("GradientSync", world, parameters, {codec, world.size()}, detail::Ownership::replicated,
                  options) {}

  /// Call it after backward. Every gradient then holds the mean over all samples, unscaled and clipped.
  ///
  /// If any gradient was not finite, all are filled with NaN, so that the trainer's own checks fire. After a
  /// skip, or with no samples at all, they are left as they were.
  StepResult average(const StepOptions& options = {}) {
    const StepResult result = pipeline_.step(options, {}, [&](T clip) { hand_back(clip); });
    if (!detail::is_finite(result.grad_norm)) {
      // All ones is a NaN in every floating type.
      for (const Tensor& tensor : pipeline_.tensors())
        pipeline_.device().fill(tensor.gradient.bytes(), std::byte{0xff});
    }
    return result;
  }

  /// Copies rank 0's weights and buffers to all ranks.
  void broadcast_weights() { pipeline_.broadcast_weights(); }

  /// Calls `visit(const State&)` on each piece of this rank's state.
  void visit_state(StateVisitor visit) { pipeline_.visit_state(visit); }

  [[nodiscard]] B& world() const { return *world_; }
  /// By this rank, since construction.
  [[nodiscard]] std::uint64_t bytes_sent() const { return pipeline_.bytes_sent(); }

 private:
  void hand_back(T clip) {
    for (std::size_t i = 0; i < pipeline_.buckets().size(); ++i) {
      for (const detail::Member& member : pipeline_.buckets()[i].members) {
        const View gradient = pipeline_.tensor(member.slot).gradient;
        if (!pipeline_.used(member.slot)) {
          pipeline_.device().zero(gradient.bytes());
        } else if (!gradient.empty()) {
          detail::narrow(pipeline_.device(), member.range.of(pipeline_.mean(i).values), gradient, clip);
        }
      }
    }
  }

  B* world_;
  detail::Pipeline<T, D> pipeline_;
};

}  // namespace gradwire
