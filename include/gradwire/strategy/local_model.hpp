#pragma once

#include <algorithm>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "gradwire/comm/packets.hpp"
#include "gradwire/core/algorithms.hpp"
#include "gradwire/core/copy.hpp"
#include "gradwire/strategy/data_parallel.hpp"
#include "gradwire/strategy/flat_layout.hpp"
#include "gradwire/strategy/pending_writes.hpp"

namespace gradwire::detail {

/// For weights that were not finite when they were to be shared, which has now happened `in_a_row` times.
GRADWIRE_COLD inline void report_lost_period(const Channel& channel, WeightStatus& status,
                                             std::string_view whose, std::int64_t in_a_row, bool warns) {
  status.count_step(false, not_a_number());
  if (in_a_row >= 3)
    throw Error(text(whose, " were not finite at the end of ", in_a_row,
                     " periods in a row. The model has diverged; lower the rate."));
  if (warns) channel.warn(text(whose, " were not finite, so the steps of this period are dropped."));
}

/// One rank's own weights, and an optimizer that steps them alone. They lie in one array of `T` and are
/// copied to the tensors, which are thus free to show the ranks' common weights for a while.
template <Optimizer O, Real T, Device D>
class LocalModel {
 public:
  /// Is told of writes to the common weights: any while the tensors show those, and tensors that were loaded.
  using CommonWrite = FunctionRef<void(Range, const ShownTensor<T>&)>;

  /// All ranks of `world` call this together. With `per_host`, the ranks of a host step as one.
  GRADWIRE_COLD LocalModel(AnyBackend& world, const Parameters<T, D>& parameters, O optimizer,
                           const SyncOptions& options, bool per_host = false)
      : parameters_(parameters),
        guard_(*parameters.table(), parameters.device()),
        traces_(parameters),
        layout_(FlatLayout::of(parameters.tensors(), static_cast<std::size_t>(options.dense_below))),
        weights_(device().template allocate<T>(layout_.count)),
        pending_(parameters, layout_.count),
        write_counts_(device().template allocate<double>(layout_.tensors.size())),
        written_(layout_.tensors.size()),
        activity_(layout_.tensors.size(), resting),
        mirror_(tensors_over(parameters, layout_, weights(), true)),
        hosts_(per_host ? std::optional(HostGroups(world.channel())) : std::nullopt),
        worker_(std::make_unique<AnyBackend>(
            hosts_ ? AnyBackend(world.channel().open_for_data("LocalSgd", hosts_->own, 0))
                   : world.fixed_ranks().split(world.rank()))),
        stepper_(Inner{}, *worker_, mirror_, Dense{}, std::move(optimizer),
                 SyncOptions{.clip_norm = options.clip_norm,
                             .local_clip_norm = options.local_clip_norm,
                             .broadcast = false,
                             .check_weights = options.check_weights,
                             .threads = options.threads}) {
    if (!options.master_weights)
      throw InvalidArgument(
          "ranks that step alone keep their weights in full precision, and cannot turn master_weights off.");
    take_weights();
  }

  /// Call `take_writes` first. The tensors show this rank's own weights afterwards.
  StepResult step(const StepOptions& options) {
    parameters_.table()->status().open_step();
    guard_.check(*parameters_.table(), device());
    if (!parameters_.table()->status().owed.empty()) add_owed(parameters_, options);
    return step(options, [&](std::size_t slot) { return parameters_[{slot}].gradient; });
  }

  /// With other gradients than the tensors' own, once a sync has checked the tensors.
  StepResult step(const StepOptions& options, FunctionRef<View(std::size_t slot)> gradient_of) {
    for (std::size_t i = 0; i < layout_.tensors.size(); ++i) {
      const View gradient = gradient_of(layout_.tensors[i].slot);
      if (!same_view(gradient, mirror_[{i}].gradient))
        mirror_.table()->rebind({i}, mirror_[{i}].weights, gradient);
    }
    StepResult result = stepper_.step(options);
    result.bytes_sent = 0;  // They have not left the host.
    traces_.conclude(options, result);
    for (std::size_t i = 0; i < activity_.size() && result.applied; ++i) {
      if (stepper_.pipeline().context().agreement.used(i)) activity_[i] = trained;
    }
    if (result.applied || settled()) show_own();
    common_ = {};
    return result;
  }

  /// Takes what the user has written to the tensors into this rank's own weights. It waits for the device.
  void take_writes(CommonWrite write_common) {
    count_writes();
    for (std::size_t i = 0; i < layout_.tensors.size(); ++i) {
      const std::size_t slot = layout_.tensors[i].slot;
      const Range range = layout_.tensors[i].range;
      const bool replaced = std::exchange(parameters_.table()->status().replaced[slot], std::uint8_t{0}) != 0;
      if (written_[i] == 0 && !replaced) continue;
      const ShownTensor<T> tensor{parameters_[{slot}].weights, range.of(shown()), replaced};
      const bool common = settled() || replaced;
      if (common) write_common(range, tensor);
      if (!common && activity_[i] == resting) activity_[i] = only_written;
      if (replaced && !settled() && !common_.empty()) tensor.copy_writes(device(), range.of(common_.span()));
      if (!common || pending_.any()) tensor.copy_writes(device(), range.of(pending_.patch()));
      if (settled()) tensor.copy_writes(device(), range.of(weights()));
      tensor.take_writes(device());
    }
  }

  /// Forgets this rank's own weights, and takes the tensors'.
  void take_weights() {
    parameters_.table()->follow_weights();
    for (const FlatTensor& tensor : layout_.tensors)
      widen(device(), parameters_[{tensor.slot}].weights, tensor.range.of(weights()));
    start_anew();
  }

  /// After `weights` have been replaced with the common ones, whatever the tensors held.
  void start_anew() {
    fill_with(parameters_.table()->status().replaced, std::uint8_t{0});
    settled_ = false;
    start_period();
  }

  /// After this rank has shared its writes, and the progress of the tensors that are `shared`.
  void start_period(FunctionRef<bool(std::size_t index)> shared = [](std::size_t /*index*/) {
    return true;
  }) {
    pending_.clear();
    for (std::size_t i = 0; i < activity_.size(); ++i) {
      if (shared(i)) activity_[i] = resting;
    }
    common_ = {};
  }

  /// Whether a tensor of the layout has made no progress in this period.
  [[nodiscard]] bool rests(std::size_t index) const { return activity_[index] == resting; }

  /// Moves the writes on which all ranks agree from this rank's progress into `common`; see `PendingWrites`.
  void share_agreed_writes(Channel& channel, std::span<T> common, FunctionRef<void(std::size_t)> on_agreed) {
    pending_.apply_agreed(channel, layout_, common, [&](std::size_t index) {
      on_agreed(index);
      if (activity_[index] == only_written) activity_[index] = resting;
    });
  }

  /// What the user has written since then, or nothing.
  [[nodiscard]] std::span<T> patch() { return pending_.any() ? pending_.patch() : std::span<T>(); }

  /// `share_agreed_writes` of a rank that had no patch. Another thread may call it while this rank steps.
  void share_no_writes(Channel& channel) { pending_.compare_none(channel, layout_); }

  // The next three overwrite the tensors, so `take_writes` comes first.

  void show_own() {
    settled_ = false;
    show(weights());
  }

  /// Shows the common weights, which `read` gives. Until a rank steps, they stay those that were last shown,
  /// which a `Trainer` or a checkpoint may have put ahead of `read`'s. All ranks call this together.
  void settle(AnyBackend& world, FunctionRef<void(std::span<T>)> read) {
    if (on_any_rank(world, "settle", common_.empty())) {
      common_ = device().template allocate<T>(layout_.count);
      read(common_.span());
    }
    if (on_any_rank(world, "settle", pending_.any()))
      pending_.apply_agreed(world.channel(), layout_, common_.span(), [](std::size_t /*index*/) {});
    settled_ = true;
    show(common_.span());
  }

  /// Calls `use` while the tensors hold what `read` gives, on this rank alone.
  void peek(FunctionRef<void(std::span<T>)> read, FunctionRef<void()> use) {
    const Buffer<T> other = device().template allocate<T>(layout_.count);
    read(other.span());
    show(other.span());
    try {
      use();
    } catch (...) {
      show_own();
      throw;
    }
    show_own();
  }

  [[nodiscard]] bool settled() const { return settled_; }

  /// The values that the tensors hold, in full precision.
  [[nodiscard]] std::span<T> shown() const { return settled() ? common_.span() : weights(); }

  /// Call `take_writes` first. Tensors that show the common weights keep them, whatever `visit` writes.
  GRADWIRE_COLD void visit_state(StateVisitor visit) {
    visit_tensors(parameters_, layout_, "local", weights(), Spread::averaged,
                  [&, this](const State& state) { visit(of_worker(state)); });
    visit(stored_as(Storage::zero_if_absent, loose_state("activity", activity_, Spread::own)));
    pending_.visit_state(visit, [&, this](std::span<T> patch, Storage storage) {
      visit_tensors(parameters_, layout_, "written", patch, Spread::own,
                    [&](const State& state) { visit(stored_as(storage, state)); });
    });
    stepper_.visit_state([&, this](State state) {
      if (hosts_ && state.spread == Spread::sliced)
        state.part = HostPart{hosts_->own, hosts_->count, state.part.whole};
      if (!state.name.starts_with("optimizer")) state.spread = Spread::averaged;
      visit(state);
    });
    if (!settled()) show_own();
  }

  /// Marks state that all ranks of this worker hold whole and alike.
  [[nodiscard]] State of_worker(State state) const {
    if (hosts_) state.part = HostPart{hosts_->own, hosts_->count, state.values.size(), hosts_->seat > 0};
    return state;
  }

  /// The ranks that step as one.
  [[nodiscard]] int ranks() const { return worker_->size(); }
  [[nodiscard]] std::span<T> weights() const { return weights_.span(); }
  [[nodiscard]] const FlatLayout& layout() const { return layout_; }
  [[nodiscard]] const D& device() const { return parameters_.device(); }
  [[nodiscard]] std::int64_t applied_steps() const { return stepper_.steps(); }
  [[nodiscard]] O& optimizer() { return stepper_.optimizer(); }

 private:
  /// What has happened to a tensor in this period. Checkpoints store these numbers.
  static constexpr std::uint8_t trained = 0, resting = 1, only_written = 2;

  void count_writes() {
    parameters_.table()->follow_weights();
    guard_.check_as_bound(*parameters_.table(), device());
    if (written_.empty()) return;
    device().zero(std::as_writable_bytes(write_counts_.span()));
    device().side_by_side(layout_.tensors.size(), [this](std::size_t i) {
      const FlatTensor& tensor = layout_.tensors[i];
      ShownTensor<T>{parameters_[{tensor.slot}].weights, tensor.range.of(shown())}.count_writes(
          device(), write_counts_.data() + i);
    });
    device().download(std::as_bytes(write_counts_.span()), array_bytes(written_));
  }

  void show(std::span<T> flat) const {
    parameters_.table()->follow_weights();
    device().side_by_side(layout_.tensors.size(), [&, this](std::size_t i) {
      const FlatTensor& tensor = layout_.tensors[i];
      narrow(device(), tensor.range.of(flat), parameters_[{tensor.slot}].weights);
      parameters_.table()->note_write(tensor.slot);
    });
  }

  Parameters<T, D> parameters_;
  TableGuard guard_;
  StepTraces traces_;
  FlatLayout layout_;
  Buffer<T> weights_;
  Buffer<T> common_;  ///< From a `settle` to the next step.
  bool settled_ = false;
  PendingWrites<T, D> pending_;
  Buffer<double> write_counts_;  ///< By tensor of the layout, as are the next two.
  std::vector<double> written_;  ///< The same on the host.
  std::vector<std::uint8_t> activity_;
  Parameters<T, D> mirror_;
  std::optional<HostGroups> hosts_;
  std::unique_ptr<AnyBackend> worker_;  ///< This rank alone, or those of its host.
  DataParallel<AnyBackend, Dense, O, T, D> stepper_;
};

}  // namespace gradwire::detail
