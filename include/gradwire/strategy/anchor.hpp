#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <numeric>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "gradwire/step/background_step.hpp"
#include "gradwire/strategy/anchor_formulas.hpp"
#include "gradwire/strategy/data_parallel.hpp"
#include "gradwire/strategy/flat_layout.hpp"
#include "gradwire/strategy/inherited_progress.hpp"

namespace gradwire::detail {

/// The common weights of a `LocalSgd`, and the averages that move them. An average takes one fragment of the
/// tensors. It begins with `launch`, and ends with `land`, which brings its result to this rank's own
/// weights. If it is delayed, it runs on a thread in between, from a copy of those weights.
template <Backend B, class C, Optimizer Outer, Real T, Device D>
class Anchor {
 public:
  /// This rank's part in an average.
  struct Launch {
    std::size_t fragment = 0;
    StepOptions options;
  };

  /// All ranks call this together. `own` is laid out by `layout`, and `model` shows it.
  GRADWIRE_COLD Anchor(B& world, const Parameters<T, D>& model, FlatLayout layout, std::span<T> own,
                       const C& codec, Outer outer, const SyncOptions& sync, bool delayed,
                       std::function<void(Channel&)> compare_no_writes)
      : swarm_(world.swarm().get()),
        model_(model),
        layout_(std::move(layout)),
        own_(own),
        is_delayed_(delayed),
        values_(device().template allocate<T>(own.size())),
        sent_(device().template allocate<T>(delayed ? own.size() : 0)),
        deltas_(device().template allocate<T>(delayed ? layout_.longest_fragment() : 0)),
        squares_(device().template allocate<double>(1)),
        under_way_(layout_.tensors.size()),
        owed_(layout_.tensors.size()),
        tensors_(tensors_over(model, layout_, values_.span(), false)),
        outer_(Inner{}, world, tensors_, codec, std::move(outer), sync),
        compare_no_writes_(std::move(compare_no_writes)) {
    if (delayed) background_.emplace(outer_.pipeline(), "a delay", [this] { average_in_background(); });
    if (swarm() != nullptr)
      swarm()->set_background(join_ = std::make_shared<std::function<void()>>([this] { join(); }));
    reset();
  }

  /// Waits until an average that is under way has moved the anchor.
  void join() {
    if (swarm() != nullptr) swarm()->before_join();
    noting_failure([this] {
      if (background_) background_->join();
    });
    bytes_sent_ = outer_.bytes_sent();
  }

  /// It joins first.
  [[nodiscard]] std::span<T> values() {
    join();
    return values_.span();
  }

  /// Makes this rank's own weights the anchor, and drops an average that is under way.
  void reset() {
    convert<T>(device(), own_, values());
    std::ranges::fill(under_way_, std::uint8_t{0});
    std::ranges::fill(owed_, std::uint8_t{0});
  }

  /// Takes over what the user has written to the common weights.
  void write(Range range, const ShownTensor<T>& tensor) {
    tensor.copy_writes(device(), range.of(values()));
    if (needs_sent()) tensor.copy_writes(device(), range.of(sent_.span()));
  }

  /// Weights that the user wrote while their average was under way have not been moved by it. If all ranks
  /// wrote the same to a tensor, that is right, and this is told so.
  void forgive(std::size_t index) { owed_[index] = 0; }

  /// Otherwise the writes are progress like any other, and this makes up for the move. Returns whether it
  /// did.
  bool pay_what_is_owed() {
    bool any = false;
    for (std::size_t i = 0; i < layout_.tensors.size(); ++i) {
      if (std::exchange(owed_[i], std::uint8_t{0}) == 0) continue;
      rebase(layout_.tensors[i].range);
      any = true;
    }
    return any;
  }

  /// The last average must have landed. A tensor that `rests` has made no progress.
  void launch(const Launch& launch, FunctionRef<bool(std::size_t index)> rests) {
    launch_ = launch;
    merging_ = {};
    if (!is_delayed_) sent_ = {};  // It may have come from the checkpoint of a run with a delay.
    std::size_t at = 0;
    for (std::size_t i = 0; i < layout_.tensors.size(); ++i) {
      const Range range = layout_.tensors[i].range;
      const bool takes_part = layout_.tensors[i].fragment == launch.fragment;
      under_way_[i] = takes_part ? 1 : 0;
      if (takes_part && is_delayed_) convert<T>(device(), range.of(own_), range.of(sent_.span()));
      // Without a delay, nobody needs this rank's own weights any more, so the delta takes their place.
      View delta;
      if (takes_part) inherited_.give(i, merging_);
      if (takes_part && (!rests(i) || merging_.has(i)))
        delta = is_delayed_ ? deltas_.span().subspan(std::exchange(at, at + range.size()), range.size())
                            : range.of(own_);
      if (!same_view(delta, tensors_[{i}].gradient))
        tensors_.table()->rebind({i}, tensors_[{i}].weights, delta);
    }
    if (!is_delayed_) return noting_failure([this] { average(outer_.optimizer()); });
    optimizer_at_launch_.emplace(outer_.optimizer());
    if (swarm() != nullptr) swarm()->before_launch();
    noting_failure([this] { background_->start(); });
  }

  [[nodiscard]] bool under_way() const { return std::ranges::count(under_way_, 1) > 0; }

  /// Waits for the average, and moves this rank's own weights by its result. If that failed, they all go back
  /// to the anchor. `patch` has what the user has written to them since the launch, or is empty.
  StepResult land(std::span<T> patch) {
    const std::span<const T> anchor = values();
    StepResult result{outcome_.applied != 0, outcome_.norm, static_cast<std::int64_t>(outcome_.samples),
                      static_cast<std::uint64_t>(outcome_.bytes)};
    const bool failed = !result.applied && result.samples > 0;
    for (std::size_t i = 0; i < layout_.tensors.size(); ++i) {
      const Range r = layout_.tensors[i].range;
      if (std::exchange(under_way_[i], std::uint8_t{0}) == 0 && !failed) continue;
      if (failed || sent_.empty()) {
        convert<T>(device(), r.of(anchor), r.of(own_));
      } else if (patch.empty()) {
        rebase(r);
      } else {
        device().template for_each<T>(Rebase<T>{}, r.of(anchor), r.of(sent_.span()), read_only(r.of(patch)),
                                      r.of(own_));
        owed_[i] = 1;
      }
    }
    if (failed && !patch.empty()) apply_patch(device(), patch, own_);
    if (result.applied)
      result.drift = Drift{
          .worker = outer_.world().rank(), .to_centre = outcome_.to_centre, .to_mean = outcome_.to_mean};
    return result;
  }

  /// Whether an average has brought a rank's `stop` since the last call.
  bool take_stop() {
    join();
    return std::exchange(heard_stop_, std::uint8_t{0}) != 0;
  }

  /// An average that is under way has moved the anchor when this shows it, and lands as it would have. Ranks
  /// must show the same state, so what is owed is kept if there are `any_writes`, on which they agree.
  GRADWIRE_COLD void visit_state(StateVisitor visit, bool any_writes) {
    visit_tensors(model_, layout_, "anchor", values(), Spread::same, visit);
    outer_.visit_state([&](State state) {
      const std::string name = text(state.name == "residual" ? "" : "outer_", state.name);
      state.name = name;
      visit(state);
    });
    visit(stored_as(Storage::zero_if_absent, loose_state("under_way", under_way_)));
    visit(stored_as(Storage::zero_if_absent, loose_state("owed", owed_, Spread::own)));
    if (sent_.empty()) sent_ = device().template allocate<T>(own_.size());
    for (std::size_t i = 0; i < layout_.tensors.size(); ++i) {
      const Range range = layout_.tensors[i].range;
      if (under_way_[i] == 0 && owed_[i] == 0)
        convert<T>(device(), range.of(values_.span()), range.of(sent_.span()));
      visit(stored_as(under_way_[i] != 0 || any_writes ? Storage::plain : Storage::blank,
                      {tensors_[{i}].name, "sent", 0, range.of(sent_.span()), true, Spread::averaged}));
    }
    if (!under_way()) outcome_ = Outcome();
    visit(stored_as(under_way() ? Storage::plain : Storage::blank,
                    state_of_fields<double>("outcome", outcome_, Spread::own)));
    if (!is_delayed_ && !needs_sent()) sent_ = {};
    if (swarm() != nullptr) inherited_.visit_state(visit);
  }

  /// Before its `launch`, a rank with writes calls all others to compare them, on the channel that this
  /// returns. It does so by skipping the outer step, so that an average without writes needs no flight for
  /// that.
  [[nodiscard]] Channel& call_for_comparison() {
    noting_failure(
        [this] { step_outer({.skip = true}, outer_.optimizer(), [](StepContext<T, D>& /*step*/) {}); });
    return outer_.pipeline().channel();
  }

  // A member of a swarm comes and goes.

  /// Before a newcomer gets the run's state.
  GRADWIRE_COLD void forget_run() {
    join();
    outer_.pipeline().seat().forget_run();
    std::ranges::fill(owed_, std::uint8_t{0});
    heard_stop_ = 0;
  }

  /// A newcomer must stop with the members when the average that is under way lands.
  [[nodiscard]] State heard_stop() {
    join();
    return loose_state("heard_stop", std::span(&heard_stop_, 1));
  }

  /// Once it has that state: this rank's own weights start from the anchor, as if it had sent just that.
  GRADWIRE_COLD void enter_run() {
    convert<T>(device(), values_.span(), own_);
    if (!sent_.empty()) convert<T>(device(), values_.span(), sent_.span());
  }

  /// What this rank has not shared, once nothing is under way. `samples` has those of a tensor of the layout.
  GRADWIRE_COLD Packet estate(FunctionRef<std::int64_t(std::size_t)> samples) {
    for (std::size_t i = 0; i < layout_.tensors.size(); ++i) {
      if (samples(i) == 0) continue;
      std::vector<T> delta = on_host(device(), layout_.tensors[i].range.of(values()));
      const std::vector<T> own = on_host(device(), layout_.tensors[i].range.of(own_));
      std::ranges::transform(delta, own, delta.begin(), std::minus());
      if (std::ranges::all_of(delta, [](T value) { return is_finite(value); }))
        inherited_.add<T>(i, delta, samples(i));
    }
    return inherited_.packed();
  }

  void inherit(Packet& estate) { inherited_.unpack(estate); }
  [[nodiscard]] DataParallel<B, C, Outer, T, D>& outer() { return outer_; }

  [[nodiscard]] Outer& optimizer() { return outer_.optimizer(); }
  [[nodiscard]] int compressing_hosts() const { return outer_.compressing_hosts(); }
  [[nodiscard]] std::int64_t averages() const { return outer_.steps(); }
  /// An average counts once somebody has waited for it.
  [[nodiscard]] std::uint64_t bytes_sent() const { return bytes_sent_; }

 private:
  /// Of the last average. All are doubles, so that a checkpoint holds them as one array.
  struct Outcome {
    double applied = 0, norm = 0, samples = 0, bytes = 0, to_centre = 0, to_mean = 0;
  };

  [[nodiscard]] const D& device() const { return model_.device(); }

  [[nodiscard]] ChangingWorld* swarm() const { return MayBeSwarm<B> ? swarm_ : nullptr; }

  static std::vector<T> on_host(const D& on, std::span<const T> values) {
    std::vector<T> copy(values.size());
    on.download(std::as_bytes(values), std::as_writable_bytes(std::span(copy)));
    return copy;
  }

  GRADWIRE_COLD void merge_inheritance(const D& on) {
    const std::int64_t own_samples =
        std::exchange(launch_.options.samples, launch_.options.samples + merging_.most_samples());
    for (std::size_t i = 0; i < layout_.tensors.size(); ++i) {
      if (!merging_.has(i)) continue;
      const std::span<T> there = tensors_[{i}].gradient.template as<T>();
      std::vector<T> delta = on_host(on, there);
      merging_.blend_into<T>(i, delta, own_samples);
      on.upload(std::as_bytes(std::span(delta)), std::as_writable_bytes(there));
    }
  }

  [[nodiscard]] bool needs_sent() const { return under_way() || std::ranges::count(owed_, 1) > 0; }

  void rebase(Range range) const {
    device().template for_each<T>(Rebase<T>{}, read_only(range.of(values_.span())),
                                  read_only(range.of(sent_.span())), range.of(own_));
  }

  /// An average that breaks off leaves no state to go on from, or to save, unless a swarm has undone it.
  void noting_failure(FunctionRef<void()> work) {
    if (failure_) std::rethrow_exception(failure_);
    try {
      work();
    } catch (...) {
      if (swarm() == nullptr || !is_undone()) failure_ = std::current_exception();
      if (!is_delayed_) std::ranges::fill(under_way_, std::uint8_t{0});
      outcome_ = Outcome();
      throw;
    }
  }

  /// In a handler: whether a member of a swarm has lost the others, which happens before anything changes.
  GRADWIRE_COLD static bool is_undone() try { throw; } catch (const LeftBehind&) {
    return true;
  } catch (const Timeout&) {
    return true;
  } catch (...) {
    return false;
  }

  /// The weights that a tensor had at the launch. Without a delay the model still shows them.
  [[nodiscard]] View sent(std::size_t index) const {
    const FlatTensor& tensor = layout_.tensors[index];
    return is_delayed_ ? View(tensor.range.of(sent_.span())) : model_[{tensor.slot}].weights;
  }

  /// A member that is left behind learns that from its next step, and until then has the anchor that it had.
  void average_in_background() try {
    if (swarm() != nullptr) swarm()->enter_background();
    average(*optimizer_at_launch_);
  } catch (const LeftBehind&) {
    outcome_ = Outcome();
  }

  /// The public `step` would offer a swarm's newcomers the outer strategy alone.
  StepResult step_outer(const StepOptions& options, const Outer& optimizer,
                        FunctionRef<void(StepContext<T, D>&)> inspect) {
    outer_.queue_step(options, optimizer, inspect);
    return outer_.wait();
  }

  /// Ranks weigh by the samples that they have learnt from.
  void average(const Outer& optimizer) {
    const double to_centre = find_deltas(outer_.pipeline().device());
    if (swarm() != nullptr && merging_.most_samples() > 0) merge_inheritance(outer_.pipeline().device());
    double to_mean = 0;
    const auto take_step = [&, this] {
      return step_outer(launch_.options, optimizer,
                        [&, this](StepContext<T, D>& step) { to_mean = distance_to_mean(step); });
    };
    StepResult result = take_step();
    if (outer_.pipeline().context().agreement.skipped()) {
      compare_no_writes_(outer_.pipeline().channel());
      result = take_step();
    }
    if (outer_.stopping()) heard_stop_ = 1;
    const auto bytes = static_cast<double>(outer_.bytes_sent() - bytes_sent_);
    outcome_ = Outcome{result.applied ? 1.0 : 0.0,
                       result.grad_norm,
                       static_cast<double>(result.samples),
                       bytes,
                       to_centre,
                       to_mean};
  }

  /// Returns their norm.
  [[nodiscard]] double find_deltas(const D& on) const {
    on.zero(std::as_writable_bytes(squares_.span()));
    for (std::size_t i = 0; i < layout_.tensors.size(); ++i) {
      const Range range = layout_.tensors[i].range;
      if (tensors_[{i}].gradient.empty()) continue;
      on.template accumulate<T>(squares_.data(), Delta{}, read_only(range.of(values_.span())),
                                read_only(range.of(is_delayed_ ? sent_.span() : own_)),
                                tensors_[{i}].gradient.template as<T>());
    }
    double squares = 0;
    on.download(std::as_bytes(squares_.span()), std::as_writable_bytes(std::span(&squares, 1)));
    return std::sqrt(squares);
  }

  /// The exchange has used the deltas' memory, so this goes by the weights that were sent.
  double distance_to_mean(StepContext<T, D>& step) {
    by_tile_.assign(step.plan.tiles().size(), 0);
    step.for_each_mean({0, by_tile_.size()}, [&, this](D& worker, std::size_t tile, const Member& member,
                                                       Range run, std::span<T> mean) {
      const Range part = run.within(member.range);
      const std::span<const T> anchor = layout_.tensors[member.slot].range.of(values_.span());
      by_tile_[tile] += visit_tensor<T>(part_of(sent(member.slot), part), [&](auto weights) {
        return worker.template sum<T>(SquaredDistanceToMean{}, read_only(weights), part.of(anchor),
                                      read_only(mean));
      });
    });
    return std::sqrt(std::accumulate(by_tile_.begin(), by_tile_.end(), 0.0));
  }

  ChangingWorld* swarm_;  ///< `outer_` keeps it alive.
  Parameters<T, D> model_;
  FlatLayout layout_;
  std::span<T> own_;
  bool is_delayed_;  ///< The thread cannot ask `background_`, which is empty while it waits for the thread's
                     ///< end.
  Buffer<T> values_;
  Buffer<T> sent_;    ///< With a delay: this rank's own weights at the launch.
  Buffer<T> deltas_;  ///< With a delay: those of one fragment.
  Buffer<double> squares_;
  std::vector<double> by_tile_;          ///< For `distance_to_mean`.
  std::vector<std::uint8_t> under_way_;  ///< By tensor of the layout, as is the next.
  std::vector<std::uint8_t> owed_;
  Parameters<T, D> tensors_;
  DataParallel<B, C, Outer, T, D> outer_;
  std::function<void(Channel&)> compare_no_writes_;
  Launch launch_;
  std::optional<Outer> optimizer_at_launch_;  ///< The user may change the original meanwhile.
  Outcome outcome_;
  std::uint8_t heard_stop_ = 0;
  std::uint64_t bytes_sent_ = 0;
  std::exception_ptr failure_;
  InheritedProgress inherited_, merging_;           ///< The second is in the average that is under way.
  std::shared_ptr<std::function<void()>> join_;     ///< For a swarm.
  std::optional<BackgroundStep<T, D>> background_;  ///< It is last, since its thread uses all others.
};

}  // namespace gradwire::detail
