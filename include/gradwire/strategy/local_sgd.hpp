#pragma once

#include <cmath>
#include <cstdint>
#include <exception>
#include <limits>
#include <memory>
#include <numeric>
#include <string>
#include <utility>

#include "gradwire/optim/sgd.hpp"
#include "gradwire/strategy/local_model.hpp"

namespace gradwire {

struct LocalOptions {
  /// The steps from one average to the next.
  Count period = 8;
  /// So many first steps average their gradients, uncompressed, as `DataParallel` does.
  Count warm_up_steps = 0;
};

namespace detail {

/// From a rank's weights to the mean of all ranks' weights, which is the anchor less the mean delta.
struct SquaredDistanceToMean {
  template <Value V>
  GRADWIRE_INLINE V operator()(const V& weight, const V& anchor, const V& mean_delta) const {
    const V distance = (anchor - weight) - mean_delta;
    return distance * distance;
  }
};

GRADWIRE_COLD inline const LocalOptions& agreed(AnyBackend& world, const LocalOptions& options) {
  require_at_least("LocalSgd's period", options.period, 1);
  require_at_least("LocalSgd's warm_up_steps", options.warm_up_steps, 0);
  Agreement agreement;
  agreement.add("the period", text(std::int64_t{options.period}));
  agreement.add("warm_up_steps", text(std::int64_t{options.warm_up_steps}));
  Channel& channel = world.channel();
  channel.run("LocalSgd", [&] { agreement.require(channel, "Use the same options on every rank."); });
  return options;
}

}  // namespace detail

/// Local SGD (Stich, 2019): each rank steps alone, and every so often all average. What they average, through
/// the codec, is how far each has come from the last average, the anchor. The `Outer` optimizer takes the
/// mean of that as the anchor's gradient (DiLoCo, Douillard et al., 2023). Without one, weights are just
/// averaged.
///
/// All ranks make the same number of steps. Only the steps that average send anything.
///
/// What all ranks write alike to their weights moves the anchor by just that, past codec and outer optimizer.
template <Backend B, class C, Optimizer O, Real T = float, Device D = Host, Optimizer Outer = Sgd>
  requires Codec<C, D>
class LocalSgd {
 public:
  /// All ranks call this together. It copies rank 0's weights and buffers to all. `world` must outlive it.
  /// Of `sync`, the limits on norms act on each rank's gradient, and all else on the average.
  LocalSgd(B& world, Parameters<T, D>& parameters, const C& codec, O optimizer, Outer outer,
           const LocalOptions& options = {}, const SyncOptions& sync = {})
      : world_(&world),
        parameters_(parameters),
        options_(detail::agreed(world, checked(options, codec, optimizer))),
        together_(std::make_unique<detail::Pipeline<T, D>>("LocalSgd", world, parameters,
                                                           detail::Compression<T, D>(Dense{}),
                                                           detail::Ownership::gathered, sync)),
        local_(world, parameters, std::move(optimizer), with_threads(sync)),
        anchor_(device().template allocate<T>(local_.weights().size())),
        anchored_(local_.tensors_over(anchor_.span(), local_.weights(), false)),
        outer_(world, anchored_, codec, std::move(outer), for_average(sync)) {
    drop_anchor();
  }

  LocalSgd(B& world, Parameters<T, D>& parameters, const C& codec, O optimizer,
           const LocalOptions& options = {}, const SyncOptions& sync = {})
      : LocalSgd(world, parameters, codec, std::move(optimizer), Sgd{.lr = 1}, options, sync) {}

  /// Call it after backward. The gradients are scratch afterwards. Past the warm-up, a skip or a gradient
  /// that is not finite costs only this rank its step. An average that fails costs all ranks their period,
  /// and its step is not `applied`.
  StepResult step(const StepOptions& options = {}) {
    const std::uint64_t before = bytes_sent();
    stopping_ = false;
    take_writes();
    StepResult result =
        counts_.warm_up_steps < options_.warm_up_steps ? step_together(options) : step_alone(options);
    result.bytes_sent = bytes_sent() - before;
    return result;
  }

  /// Averages now, unless that has just happened. All ranks call this together, as at the end of a run.
  StepResult flush() {
    const std::uint64_t before = bytes_sent();
    unsettle();
    StepResult result;
    if (counts_.steps_in_period > 0) result = average(false);
    result.bytes_sent = bytes_sent() - before;
    return result;
  }

  /// The tensors hold the anchor from now on, until `unsettle` gives them this rank's own weights back.
  /// All ranks call this together. Neither changes the run.
  void settle() {
    take_writes();
    if (!settled())
      local_.settle(*world_,
                    [&](std::span<T> common) { detail::convert<T>(device(), anchor_.span(), common); });
  }
  void unsettle() {
    take_writes();
    if (settled()) local_.show_own();
  }
  [[nodiscard]] bool settled() const { return local_.settled(); }

  /// Any setting may change between steps. The outer optimizer's must do so in the same way on every rank.
  [[nodiscard]] O& optimizer() { return local_.optimizer(); }
  [[nodiscard]] Outer& outer_optimizer() { return outer_.optimizer(); }

  /// Makes the weights in rank 0's tensors the anchor and every rank's own, and copies its buffers.
  GRADWIRE_COLD void broadcast_weights() {
    take_writes();
    together_->broadcast_weights();
    const std::span<T> own = local_.weights();
    detail::convert<T>(device(), local_.shown(), own);
    detail::Channel& channel = together_->channel();
    channel.run("broadcast_weights", [&] {
      for (const detail::FlatTensor& tensor : local_.layout().tensors) {
        const View weights = parameters_[{tensor.slot}].weights;
        weights.holds<T>() ? detail::widen(device(), weights, tensor.range.of(own))
                           : channel.device().broadcast(std::as_writable_bytes(tensor.range.of(own)), 0);
      }
    });
    local_.start_anew();
    drop_anchor();
  }

  /// Calls `visit(const State&)` on each piece of this rank's state.
  GRADWIRE_COLD void visit_state(StateVisitor visit) {
    if (failure_) std::rethrow_exception(failure_);
    take_writes();
    visit(detail::state_of_fields<std::int64_t>("counts", counts_, Spread::same));
    visit(detail::stored_as(detail::Storage::zero_if_absent,
                            detail::loose_state("steps", std::span(&steps_, 1))));
    visit(detail::loose_state("samples", std::span(&samples_, 1), Spread::own));
    local_.visit_array(visit, "anchor", anchor_.span(), Spread::same);
    local_.visit_state(visit);
    outer_.visit_state([&](State state) {
      const std::string name = detail::text(state.name == "residual" ? "" : "outer_", state.name);
      state.name = name;
      visit(state);
    });
    // A checkpoint of format 1 does not count steps, so they are taken to have made whole periods.
    if (steps_ == 0)
      steps_ = std::min<std::int64_t>(counts_.warm_up_steps, options_.warm_up_steps) +
               outer_.steps() * options_.period + counts_.steps_in_period;
  }

  /// The steps of the warm-up that were applied, and all calls of `step` after it, through every resume.
  [[nodiscard]] std::int64_t steps() const { return steps_; }

  /// Whether the last step averaged, and any rank has given `stop` since the average before.
  [[nodiscard]] bool stopping() const { return stopping_; }
  [[nodiscard]] const Parameters<T, D>& parameters() const { return parameters_; }
  [[nodiscard]] B& world() const { return *world_; }
  /// By this rank, since construction.
  [[nodiscard]] std::uint64_t bytes_sent() const { return together_->traffic().bytes + outer_.bytes_sent(); }

  // For gradwire's own use.
  void forget_stop() { wants_to_stop_ = false; }
  void peek(detail::FunctionRef<void()> use) const {
    if (counts_.steps_in_period == 0) use();
  }

 private:
  struct Counts {
    std::int64_t warm_up_steps = 0, steps_in_period = 0;
  };

  static const LocalOptions& checked(const LocalOptions& options, const C& codec, const O& optimizer) {
    if (!detail::traits_of(codec).adds_momentum() || !detail::adds_momentum<T>(optimizer, false))
      return options;
    throw InvalidArgument(
        "under LocalSgd, Dgc would give momentum to steps that have it from their optimizer already. Set "
        "Dgc's "
        "momentum to 0, as in dgc:0.01:0, or use TopK.");
  }

  /// A rank that steps alone still shares its cores with the others.
  [[nodiscard]] SyncOptions with_threads(SyncOptions options) const {
    if constexpr (std::same_as<D, Host>) options.threads = together_->device().threads();
    return options;
  }

  /// Without sharding, every rank has the whole anchor's state, and sees the whole mean.
  static SyncOptions for_average(SyncOptions options) {
    options.clip_norm = options.local_clip_norm = 0;
    options.shard = options.broadcast = false;
    return options;
  }

  [[nodiscard]] const D& device() const { return parameters_.device(); }

  void take_writes() {
    local_.take_writes([&](detail::Range range, const detail::ShownTensor<T>& tensor) {
      tensor.copy_writes(device(), range.of(anchor_.span()));
    });
  }

  void drop_anchor() { detail::convert<T>(device(), local_.weights(), anchor_.span()); }

  StepResult step_together(const StepOptions& options) {
    detail::updater(optimizer()).validate();
    together_->start(options,
                     {detail::fingerprint<T>(optimizer(), Isa::portable), static_cast<float>(optimizer().lr)},
                     [](const detail::Verdict* /*verdict*/) {});
    if (together_->finish()) {
      local_.step({}, [&](std::size_t slot) {
        detail::StepContext<T, D>& step = together_->context();
        return step.agreement.used(slot) ? step.means.home(step.device, slot, detail::dtype_of<T>()) : View();
      });
      drop_anchor();
      local_.start_period();
      ++steps_;
    }
    if (settled()) local_.show_own();
    stopping_ = together_->stopping();
    counts_.warm_up_steps += together_->result().samples > 0 ? 1 : 0;
    return together_->result();
  }

  StepResult step_alone(const StepOptions& options) {
    // The optimizers' states now differ, so a resumed run must not take up a longer warm-up.
    counts_.warm_up_steps = std::numeric_limits<std::int64_t>::max();
    StepResult result = local_.step(options);
    ++steps_;
    samples_ += result.applied ? result.samples : 0;
    wants_to_stop_ = wants_to_stop_ || options.stop;
    if (++counts_.steps_in_period < options_.period) return result;
    const StepResult averaged = average(std::exchange(wants_to_stop_, false));
    stopping_ = outer_.stopping();
    result.drift = averaged.drift;
    if (!averaged.applied && averaged.samples > 0)
      result = StepResult{false, averaged.grad_norm, result.samples};
    return result;
  }

  /// Ranks weigh by the samples that they have learnt from. If a delta is not finite, all go back to the
  /// anchor.
  StepResult average(bool stop) {
    local_.share_agreed_writes(together_->channel(), anchor_.span());
    StepResult result;
    try {
      result = move_anchor(stop);
    } catch (...) {
      failure_ = std::current_exception();
      local_.take_weights();
      throw;
    }
    detail::convert<T>(device(), anchor_.span(), local_.weights());
    local_.start_period();
    local_.show_own();
    counts_.steps_in_period = 0;
    if (result.applied) failed_averages_ = 0;
    if (!result.applied && result.samples > 0)
      detail::report_lost_period(world_->channel(), parameters_.table()->status(), "a rank's weights",
                                 ++failed_averages_, world_->rank() == 0);
    return result;
  }

  /// This rank's delta takes the place of its own weights, as the anchor's gradient.
  StepResult move_anchor(bool stop) {
    const std::span<T> own = local_.weights();
    device().template for_each<T>(detail::Difference{}, detail::read_only(anchor_.span()),
                                  detail::read_only(own), own);
    const double to_centre = std::sqrt(device().template sum<T>(detail::Square{}, detail::read_only(own)));
    for (std::size_t i = 0; i < local_.layout().tensors.size(); ++i) {
      const View delta = local_.rests(i) ? View() : View(local_.layout().tensors[i].range.of(own));
      if (!detail::same_view(delta, anchored_[{i}].gradient))
        anchored_.table()->rebind({i}, anchored_[{i}].weights, delta);
    }
    double to_mean = 0;
    outer_.queue_step(StepOptions{.samples = std::exchange(samples_, 0), .stop = stop},
                      [&, this](detail::StepContext<T, D>& step) { to_mean = distance_to_mean(step); });
    StepResult result = outer_.wait();
    if (result.applied)
      result.drift = Drift{.worker = world_->rank(), .to_centre = to_centre, .to_mean = to_mean};
    return result;
  }

  /// The exchange has used the deltas' memory, so this goes by the weights that the tensors still show.
  double distance_to_mean(detail::StepContext<T, D>& step) {
    squares_.assign(step.plan.tiles().size(), 0);
    step.for_each_mean({0, squares_.size()}, [&](D& worker, std::size_t tile, const detail::Member& member,
                                                 detail::Range run, std::span<T> mean) {
      const detail::FlatTensor& flat = local_.layout().tensors[member.slot];
      const detail::Range part = run.within(member.range);
      squares_[tile] +=
          detail::visit_tensor<T>(detail::part_of(parameters_[{flat.slot}].weights, part), [&](auto weights) {
            return worker.template sum<T>(detail::SquaredDistanceToMean{}, detail::read_only(weights),
                                          detail::read_only(part.of(flat.range.of(anchor_.span()))),
                                          detail::read_only(mean));
          });
    });
    return std::sqrt(std::accumulate(squares_.begin(), squares_.end(), 0.0));
  }

  B* world_;
  Parameters<T, D> parameters_;
  LocalOptions options_;
  std::unique_ptr<detail::Pipeline<T, D>> together_;
  detail::LocalModel<O, T, D> local_;
  Buffer<T> anchor_;
  std::vector<double> squares_;  ///< By tile, for `distance_to_mean`.
  Parameters<T, D> anchored_;
  DataParallel<B, C, Outer, T, D> outer_;
  Counts counts_;
  std::int64_t samples_ = 0;  ///< This rank's, since the last average.
  std::int64_t steps_ = 0;
  int failed_averages_ = 0;     ///< In a row.
  std::exception_ptr failure_;  ///< What broke off an average, which leaves no state to save.
  bool wants_to_stop_ = false, stopping_ = false;
};

}  // namespace gradwire
