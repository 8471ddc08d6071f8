#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>

#include "gradwire/step/pipeline.hpp"

namespace gradwire {

/// Averages gradients over ranks, for a trainer that keeps its own loop and optimizer.
template <Backend B, class C = Dense, Real T = float, Device D = Host>
  requires Codec<C, D>
class GradientSync {
 public:
  /// All ranks call this together. It copies rank 0's weights and buffers to all, and a newcomer to a `Swarm`
  /// gets the run's. `world` must outlive it.
  GradientSync(B& world, Parameters<T, D>& parameters, const C& codec = {}, const SyncOptions& options = {})
      : world_(&world),
        parameters_(parameters),
        pipeline_(std::make_unique<detail::Pipeline<T, D>>("GradientSync", world, parameters,
                                                           detail::Compression<T, D>(checked(codec, options)),
                                                           detail::Ownership::replicated, options)) {
    if constexpr (detail::MayBeSwarm<B>) {
      Trainee trainee(*this);
      if (world.swarm() && pipeline_->seat().enrol(trainee) && options.broadcast)
        pipeline_->broadcast_weights(true);
    }
  }

  /// The same with `Dense`.
  template <std::same_as<SyncOptions> Options = SyncOptions>
  GradientSync(B& world, Parameters<T, D>& parameters, const Options& options)
      : GradientSync(world, parameters, C{}, options) {}

  /// Optional, before backward: the exchange then runs on a thread, as `ready` releases the gradients. The
  /// bits are the same. `average` ends the step, and needs no `options` again, though it may still skip.
  void begin(const StepOptions& options = {}) {
    detail::step_in<B>(*this, options, [&, this](const StepOptions& /*after*/, detail::Trainee* trainee) {
      pipeline_->begin(options, trainee);
    });
  }

  /// Changes the samples that `begin` was told, until the first `ready`.
  void set_samples(Count samples) { pipeline_->set_samples(samples); }

  /// Says that a gradient is final and free to be overwritten. Any thread may call it, in any order. Tensors
  /// that nobody names are ready at `average`. Without `begin`, it does nothing.
  void ready(Slot slot) { pipeline_->ready(slot); }

  /// Call it after backward. Every gradient then holds the mean over all samples, unscaled and clipped.
  ///
  /// After a skip, an inf or a NaN on any rank, all gradients are filled with NaN, so that a trainer's own
  /// checks fire on every rank alike. With no samples at all they are zeros.
  StepResult average(const StepOptions& options = {}) {
    detail::step_in<B>(*this, options, [this](const StepOptions& own, detail::Trainee* trainee) {
      pipeline_->start(
          own, {}, [](const detail::Verdict* /*verdict*/) {}, trainee);
    });
    pipeline_->finish();
    const StepResult& result = pipeline_->result();
    agree_on_gradients(result);
    if (result.applied) {
      hand_back(pipeline_->clip());
    } else {
      const std::byte fill{result.samples == 0 ? std::uint8_t{0} : all_ones};
      for (const Tensor& tensor : pipeline_->tensors()) {
        if (!tensor.options.frozen) pipeline_->device().fill(tensor.gradient.bytes(), fill);
      }
    }
    return result;
  }

  /// From now on, all ranks skip a step if `rule` says so on any of them. It costs each step a flight.
  /// An empty rule ends that.
  void skip_if(SkipRule rule) { pipeline_->skip_if(std::move(rule)); }

  /// Copies rank 0's weights and buffers to all ranks.
  void broadcast_weights() { pipeline_->broadcast_weights(); }

  /// Calls `visit(const State&)` on each piece of this rank's state.
  void visit_state(StateVisitor visit) { pipeline_->visit_state(visit); }

  /// The steps that were applied, through every resume. It is the same on all ranks.
  [[nodiscard]] std::int64_t steps() const { return pipeline_->steps(); }

  /// Whether any rank gave `stop` to the last step.
  [[nodiscard]] bool stopping() const { return pipeline_->stopping(); }
  [[nodiscard]] const Parameters<T, D>& parameters() const { return parameters_; }
  [[nodiscard]] B& world() const { return *world_; }
  /// By this rank, since construction.
  [[nodiscard]] std::uint64_t bytes_sent() const { return pipeline_->traffic().bytes; }
  [[nodiscard]] std::uint64_t messages_sent() const { return pipeline_->traffic().messages; }

  // For gradwire's own use.
  using Trainee = detail::SyncTrainee<GradientSync>;
  [[nodiscard]] detail::Pipeline<T, D>& pipeline() const { return *pipeline_; }

 private:
  static constexpr std::uint8_t all_ones = 0xff;  // A NaN in every floating type.

  static const C& checked(const C& codec, const SyncOptions& options) {
    const detail::CodecTraits traits = detail::traits_of(codec);
    detail::validate(options, traits);
    if (!traits.correction || traits.correction->momentum) return codec;
    throw InvalidArgument(
        "Dgc gives the mean momentum, and a GradientSync cannot see whether your optimizer adds its own. "
        "State Dgc's momentum, as in Dgc{.momentum = 0.9f} or dgc:0.001:0.9 with an optimizer that has none, "
        "or as 0.");
  }

  void agree_on_gradients(const StepResult& result) const {
    detail::TensorTable& table = *parameters_.table();
    if (table.framework() == nullptr) return;
    for (std::size_t slot = 0; slot < table.parameters().size(); ++slot) {
      const bool has = result.applied ? pipeline_->context().agreement.used(slot) : result.samples > 0;
      table.set_has_gradient(slot, has && !table.parameters()[slot].options.frozen);
    }
  }

  /// The update of this strategy: it writes the mean into the gradients.
  void hand_back(T clip) {
    detail::StepContext<T, D>& step = pipeline_->context();
    for (std::size_t index = 0; index < step.plan.buckets().size(); ++index) {
      const detail::Bucket& bucket = step.bucket(index);
      const auto lies_there = [&](std::size_t tile) {
        const detail::TileMean<T>& mean = step.means[tile];
        return mean.plain && clip == 1 && (mean.ready() || mean.scale == 1) &&
               mean.values.bytes().data() == step.means.gradient_memory(step.tile(tile)).data();
      };
      std::size_t first = bucket.tiles.begin;
      while (first < bucket.tiles.end && lies_there(first)) ++first;
      step.for_each_mean({first, bucket.tiles.end},
                         [&](D& worker, std::size_t /*tile*/, const detail::Member& member, detail::Range run,
                             std::span<T> mean) {
                           const View all = step.tensor(member.slot).gradient;
                           if (all.empty()) return;
                           const View gradient = detail::part_of(all, run.within(member.range));
                           if (gradient.holds<T>())
                             return detail::convert<T>(worker, mean, gradient.as<T>(), clip);
                           if constexpr (std::same_as<T, float>) {
                             // A residual can outgrow a 16-bit gradient. What does not fit goes back, for a
                             // later step.
                             detail::narrow_saturating(worker, mean, gradient, clip);
                             pipeline_->reducer().add_to_residual(worker, index, member, run, mean);
                           }
                         });
      for (const detail::Member& member : bucket.members) {
        if (!step.agreement.used(member.slot)) step.device.zero(step.tensor(member.slot).gradient.bytes());
      }
    }
  }

  B* world_;
  Parameters<T, D> parameters_;
  std::unique_ptr<detail::Pipeline<T, D>> pipeline_;
};

}  // namespace gradwire
