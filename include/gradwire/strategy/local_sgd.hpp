#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "gradwire/optim/sgd.hpp"
#include "gradwire/strategy/anchor.hpp"
#include "gradwire/strategy/fragment_schedule.hpp"
#include "gradwire/strategy/local_model.hpp"
#include "gradwire/strategy/local_options.hpp"
#include "gradwire/strategy/local_trainee.hpp"
#include "gradwire/strategy/round_clock.hpp"

namespace gradwire {

/// Local SGD (Stich, 2019): each rank steps alone, and every so often all average. What they average, through
/// the codec, is how far each has come from the last average, the anchor. The `Outer` optimizer takes the
/// mean of that as the anchor's gradient (DiLoCo, Douillard et al., 2023). Without one, weights are just
/// averaged.
///
/// All ranks make the same number of steps, unless periods end by the clock. With a delay, an average runs on
/// a thread, and ranks then move their weights by how far the new anchor is from what they sent (Streaming
/// DiLoCo, Douillard et al., 2025). The bits do not depend on how long it takes.
///
/// What all ranks write alike to their weights moves the anchor by just that, past codec and outer optimizer.
template <Backend B, class C, Optimizer O, Real T = float, Device D = Host, Optimizer Outer = Sgd>
  requires Codec<C, D>
class LocalSgd {
 public:
  /// All ranks call this together. It copies rank 0's weights and buffers to all, and a newcomer to a `Swarm`
  /// gets the run's. `world` must outlive it.
  /// Of `sync`, the limits on norms act on each rank's gradient, and all else on the average.
  LocalSgd(B& world, Parameters<T, D>& parameters, const C& codec, O optimizer, Outer outer,
           const LocalOptions& options = {}, const SyncOptions& sync = {})
      : world_(&world),
        parameters_(parameters),
        options_(detail::agreed(world, checked(options, codec, optimizer))),
        together_(std::make_unique<detail::Pipeline<T, D>>("LocalSgd", world, parameters,
                                                           detail::Compression<T, D>(Dense{}),
                                                           detail::Ownership::gathered, for_warm_up(sync))),
        local_(std::make_shared<Local>(world, parameters, std::move(optimizer), with_threads(sync),
                                       options.host_as_worker)),
        layout_(local_->layout().in_fragments(static_cast<std::size_t>(options.fragments))),
        schedule_(layout_, options.period, options.delay),
        round_clock_(options.period_time / static_cast<double>(layout_.fragments)),
        anchor_(std::make_unique<Anchor>(
            world, parameters, layout_, local_->weights(), codec, std::move(outer), for_average(sync),
            options.delay > 0,
            [local = local_](detail::Channel& channel) { local->share_no_writes(channel); })) {
    // In the warm-up every rank updates every matrix, and they must stay alike.
    const std::uint64_t products =
        options.warm_up_steps > 0 ? detail::probe_matrix_optimizer(together_->context(), local_->optimizer())
                                  : 0;
    if constexpr (detail::MayBeSwarm<B>) {
      if (swarm() != nullptr) enrol(products, sync.broadcast);
    }
  }

  LocalSgd(B& world, Parameters<T, D>& parameters, const C& codec, O optimizer,
           const LocalOptions& options = {}, const SyncOptions& sync = {})
      : LocalSgd(world, parameters, codec, std::move(optimizer), Sgd{.lr = 1}, options, sync) {}

  LocalSgd(LocalSgd&&) noexcept = default;
  LocalSgd& operator=(LocalSgd&&) noexcept = default;

  /// In a swarm, another member is to inherit the steps that this one has not shared.
  ~LocalSgd() {
    if constexpr (detail::MayBeSwarm<B>) {
      if (together_ && together_->context().ranks_change) bequeath_progress();
    }
  }

  /// Call it after backward. The gradients are scratch afterwards. Past the warm-up, a skip or a gradient
  /// that is not finite costs only this rank its step. An average counts in the step at which it arrives. One
  /// that fails costs all ranks their period, and that step is not `applied`.
  StepResult step(const StepOptions& options = {}) {
    return detail::step_in<B>(*this, options, [this](const StepOptions& own, detail::Trainee* trainee) {
      stopping_ = false;
      take_writes();
      // A newcomer starts from the anchor, and in the warm-up must have the members' very weights.
      if (trainee != nullptr && is_warming_up() && !local_->patch().empty()) anchor_->reset();
      if (trainee != nullptr && !is_warming_up() && (has_just_landed_ || !anchor_->under_way()))
        swarm()->between_rounds(*trainee);
      return is_warming_up() ? step_together(own, trainee) : step_alone(own);
    });
  }

  /// Averages now whatever has not been averaged yet, and waits for that. All ranks call this together, as at
  /// the end of a run.
  StepResult flush() {
    unsettle();
    std::optional<StepResult> all;
    const auto add = [&](const StepResult& result) { all = all ? with_average(*all, result) : result; };
    if (anchor_->under_way()) add(land());
    for (std::size_t fragment = 0; fragment < layout_.fragments; ++fragment) {
      if (!schedule_.has_moved(fragment)) continue;
      launch(fragment, false);
      add(land());
    }
    schedule_.start_period();
    round_clock_.reset();
    return all.value_or(StepResult());
  }

  /// The tensors hold the anchor from now on, until `unsettle` gives them this rank's own weights back.
  /// All ranks call this together. Neither changes the run.
  void settle() {
    take_writes();
    if (settled()) return;
    const std::span<T> anchor = anchor_->values();
    local_->settle(*world_, [&, this](std::span<T> common) { detail::convert<T>(device(), anchor, common); });
  }
  void unsettle() {
    take_writes();
    if (settled()) local_->show_own();
  }
  [[nodiscard]] bool settled() const { return local_->settled(); }

  /// Any setting may change between steps. The outer optimizer's must do so in the same way on every rank.
  [[nodiscard]] O& optimizer() { return local_->optimizer(); }
  [[nodiscard]] Outer& outer_optimizer() { return anchor_->optimizer(); }

  /// Makes the weights in rank 0's tensors the anchor and every rank's own, and copies its buffers.
  GRADWIRE_COLD void broadcast_weights() {
    if (!world_->is_newcomer()) broadcast(false);
  }

  /// Calls `visit(const State&)` on each piece of this rank's state. It waits for an average that is under
  /// way.
  GRADWIRE_COLD void visit_state(StateVisitor visit) {
    anchor_->join();
    take_writes();
    // Some state goes by the tensors' places, so a checkpoint with another order starts a new period.
    const std::string order = detail::text("order of tensors ", hash_of_order());
    std::uint8_t nothing = 0;
    visit(detail::stored_as(detail::Storage::zero_if_absent,
                            detail::loose_state(order, std::span(&nothing, 1))));
    schedule_.visit_state(visit);
    visit(detail::stored_as(detail::Storage::zero_if_absent,
                            detail::loose_state("steps", std::span(&steps_, 1))));
    local_->visit_state(visit);
    anchor_->visit_state(
        [&, this](const State& state) { visit(state.name == "sent" ? local_->of_worker(state) : state); },
        !local_->patch().empty());
    // A checkpoint of format 1 does not count steps, so they are taken to have made whole periods.
    if (steps_ == 0 && (!is_warming_up() || local_->applied_steps() > 0))
      steps_ = std::min<std::int64_t>(schedule_.warm_up_steps(), options_.warm_up_steps) +
               anchor_->averages() * options_.period + schedule_.steps_in_period();
  }

  /// The steps of the warm-up that were applied, and all calls of `step` after it, through every resume.
  /// Where periods end by the clock, it jumps ahead as each average leaves.
  [[nodiscard]] std::int64_t steps() const { return steps_; }

  /// Whether an average arrived in the last step, and brought some rank's `stop`.
  [[nodiscard]] bool stopping() const { return stopping_; }
  [[nodiscard]] const Parameters<T, D>& parameters() const { return parameters_; }
  [[nodiscard]] B& world() const { return *world_; }
  /// By this rank, since construction.
  [[nodiscard]] std::uint64_t bytes_sent() const {
    return together_->traffic().bytes + anchor_->bytes_sent();
  }

  // For gradwire's own use.
  using Trainee = detail::LocalTrainee<LocalSgd>;
  [[nodiscard]] std::optional<std::int64_t> steps_per_timed_round() const {
    if (!round_clock_.is_set()) return std::nullopt;
    return is_warming_up() ? 0 : options_.period / fragments_in_use();
  }
  [[nodiscard]] std::int64_t fragments_in_use() const {
    return is_warming_up() ? 1 : static_cast<std::int64_t>(layout_.fragments);
  }
  [[nodiscard]] int compressing_hosts() const { return anchor_->compressing_hosts(); }
  void forget_stop() {
    wants_to_stop_ = false;
    anchor_->take_stop();
  }
  void peek(detail::FunctionRef<void()> use) {
    if (!schedule_.any_has_moved() && !anchor_->under_way()) return use();
    if (!has_just_landed_ || settled()) return;
    take_writes();
    local_->peek([this](std::span<T> common) { detail::convert<T>(device(), anchor_->values(), common); },
                 use);
  }

 private:
  friend Trainee;
  using Local = detail::LocalModel<O, T, D>;
  using Anchor = detail::Anchor<B, C, Outer, T, D>;

  static const LocalOptions& checked(const LocalOptions& options, const C& codec, const O& optimizer) {
    if (!detail::traits_of(codec).adds_momentum() || !detail::adds_momentum<T>(optimizer, false))
      return options;
    throw InvalidArgument(
        "under LocalSgd, Dgc would give momentum to steps that have it from their optimizer already. Set "
        "Dgc's momentum to 0, as in dgc:0.01:0, or use TopK.");
  }

  /// A rank that steps alone still shares its cores with the others.
  [[nodiscard]] SyncOptions with_threads(SyncOptions options) const {
    if constexpr (std::same_as<D, Host>) options.threads = together_->device().threads();
    return options;
  }

  /// The warm-up has no codec.
  static SyncOptions for_warm_up(SyncOptions options) {
    options.residual_decay = 1;
    options.mean_over_senders = false;
    return options;
  }

  /// Without sharding, every rank has the whole anchor's state, and sees the whole mean.
  static SyncOptions for_average(SyncOptions options) {
    options.clip_norm = options.local_clip_norm = 0;
    options.shard = options.broadcast = false;
    return options;
  }

  [[nodiscard]] const D& device() const { return parameters_.device(); }

  [[nodiscard]] detail::ChangingWorld* swarm() const {
    return detail::MayBeSwarm<B> ? world_->swarm().get() : nullptr;
  }
  [[nodiscard]] bool is_warming_up() const { return schedule_.warm_up_steps() < options_.warm_up_steps; }

  [[nodiscard]] std::uint64_t hash_of_order() const {
    std::uint64_t hash = 0;
    for (const detail::FlatTensor& tensor : layout_.tensors)
      hash = detail::hash_bytes(detail::array_bytes(parameters_[{tensor.slot}].name), hash);
    return hash;
  }

  GRADWIRE_COLD void enrol(std::uint64_t products, bool broadcasts) {
    detail::Agreement& settings = together_->seat().settings;
    settings.add(detail::agreement_on(options_));
    settings.add(detail::agreement_on_optimizer<T>("the inner optimizer", optimizer(), products));
    settings.add(anchor_->outer().pipeline().seat().settings);
    Trainee trainee(*this);
    if (together_->seat().enrol(trainee) && broadcasts) broadcast(true);
  }

  GRADWIRE_COLD void bequeath_progress() noexcept try {
    if (together_->lasting_channel().link().in_forked_child()) return;
    together_->seat().swarm().bequeath(Trainee::progress_estate, [this] {
      if (anchor_->under_way()) anchor_->land(local_->patch());
      return anchor_->estate([this](std::size_t index) { return schedule_.unshared_samples(index); });
    });
  } catch (const std::exception&) {  // The last average has failed, so the steps are lost as in a death.
    return;
  }

  GRADWIRE_COLD void broadcast(bool founders) {
    take_writes();
    anchor_->join();
    together_->broadcast_weights(founders);
    const std::span<T> own = local_->weights();
    detail::convert<T>(device(), local_->shown(), own);
    detail::Channel& channel = together_->lasting_channel();
    channel.run("broadcast_weights", [&] {
      for (const detail::FlatTensor& tensor : layout_.tensors) {
        const View weights = parameters_[{tensor.slot}].weights;
        weights.holds<T>() || swarm() != nullptr
            ? detail::widen(device(), weights, tensor.range.of(own))
            : channel.device().broadcast(std::as_writable_bytes(tensor.range.of(own)), 0);
      }
    });
    local_->start_anew();
    anchor_->reset();
  }

  void take_writes() {
    local_->take_writes(
        [this](detail::Range range, const detail::ShownTensor<T>& tensor) { anchor_->write(range, tensor); });
  }

  StepResult step_together(const StepOptions& options, detail::Trainee* trainee) {
    detail::updater(optimizer()).validate();
    together_->start(
        options, {detail::fingerprint<T>(optimizer(), Isa::portable), static_cast<float>(optimizer().lr)},
        [](const detail::Verdict* /*verdict*/) {}, trainee);
    if (together_->finish()) {
      local_->step({}, [&](std::size_t slot) {
        detail::StepContext<T, D>& step = together_->context();
        return step.agreement.used(slot) ? step.means.home(step.device, slot, detail::dtype_of<T>()) : View();
      });
      anchor_->reset();
      local_->start_period();
      ++steps_;
    }
    if (settled()) local_->show_own();
    stopping_ = together_->stopping();
    if (together_->result().samples > 0) schedule_.count_warm_up_step();
    return together_->result();
  }

  StepResult step_alone(const StepOptions& options) {
    StepResult result = local_->step(options);
    has_just_landed_ = false;
    wants_to_stop_ = wants_to_stop_ || options.stop;
    const auto arrive = [&, this] {
      result = with_average(result, land());
      stopping_ = anchor_->take_stop() || stopping_;
      has_just_landed_ = true;
    };
    schedule_.count_step(result.applied ? result.samples : 0);
    const std::optional<std::size_t> turn = advance(options.samples > 0);
    if (anchor_->under_way() && (turn || schedule_.is_time_to_land())) arrive();
    if (turn) launch(*turn, std::exchange(wants_to_stop_, false));
    if (turn && options_.delay == 0) arrive();
    return result;
  }

  /// Returns the fragment whose turn it is after this step, if any.
  std::optional<std::size_t> advance(bool has_samples) {
    const bool timed = round_clock_.is_set();
    if (timed && (anchor_->under_way() || !round_clock_.ends_round(has_samples))) return std::nullopt;
    for (;;) {
      ++steps_;
      if (const std::optional<std::size_t> turn = schedule_.advance(); turn || !timed) return turn;
    }
  }

  static StepResult with_average(StepResult result, const StepResult& average) {
    result.bytes_sent += average.bytes_sent;
    result.drift = average.drift;
    if (average.applied || average.samples == 0) return result;
    return {false, average.grad_norm, result.samples, result.bytes_sent};
  }

  void launch(std::size_t fragment, bool stop) {
    const auto compare_writes = [this] {
      local_->share_agreed_writes(anchor_->call_for_comparison(), anchor_->values(),
                                  [this](std::size_t index) { anchor_->forgive(index); });
    };
    if (!local_->patch().empty()) {
      if (swarm() != nullptr && options_.delay > 0) {
        swarm()->as_in_background(compare_writes);
      } else {
        compare_writes();
      }
    }
    if (anchor_->pay_what_is_owed()) local_->show_own();
    try {
      anchor_->launch({fragment, StepOptions{.samples = schedule_.take_turn(fragment), .stop = stop}},
                      [this](std::size_t index) { return local_->rests(index); });
    } catch (...) {
      local_->take_weights();  // The deltas may have taken their place.
      throw;
    }
    local_->start_period(
        [&, this](std::size_t index) { return layout_.tensors[index].fragment == fragment; });
  }

  StepResult land() {
    StepResult result = anchor_->land(local_->patch());
    if (swarm() != nullptr) swarm()->after_landing();
    result.samples /= local_->ranks();  // Each has counted those of its whole host.
    local_->show_own();
    if (result.samples == 0) return result;
    const std::int64_t failures = schedule_.count_average(!result.applied);
    if (!result.applied)
      detail::report_lost_period(world_->channel(), parameters_.table()->status(), "a rank's weights",
                                 failures, world_->rank() == 0);
    return result;
  }

  B* world_;
  Parameters<T, D> parameters_;
  LocalOptions options_;
  std::unique_ptr<detail::Pipeline<T, D>> together_;
  std::shared_ptr<Local> local_;  ///< The anchor's thread shares it.
  detail::FlatLayout layout_;     ///< That of `local_`, in fragments.
  detail::FragmentSchedule schedule_;
  detail::RoundClock round_clock_;
  std::unique_ptr<Anchor> anchor_;
  std::int64_t steps_ = 0;
  bool has_just_landed_ = true;  ///< In the last step.
  bool wants_to_stop_ = false, stopping_ = false;
};

}  // namespace gradwire
