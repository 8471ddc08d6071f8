#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <exception>
#include <filesystem>
#include <iterator>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "gradwire/io/checkpoint_store.hpp"
#include "gradwire/io/load.hpp"
#include "gradwire/io/path_lock.hpp"
#include "gradwire/train/early_stopping.hpp"

namespace gradwire {

struct CheckpointOptions {
  Count every_steps = 0;  ///< The steps between two saves, or 0 for never.
  /// The epochs between two saves, or 0 for never.
  Count every_epochs = 1;
  Count keep = 2;  ///< The number of newest checkpoints to keep, or 0 for all.
  std::optional<Watch> best{};
};

/// A run's checkpoints in one folder on rank 0: "step-000000120" and so on, and "best". As a callback it
/// saves when its options say, and when `fit` returns. All ranks call `save` and `resume` together.
///
/// One job at a time writes to the folder: during a `fit`, or from its first `save` for as long as this
/// object lives. Another is refused, but may `list` and `resume`.
class Checkpoints : public Callback {
 public:
  explicit Checkpoints(std::filesystem::path folder, const CheckpointOptions& options = {},
                       UserState user = {})
      : store_(std::move(folder)),
        options_(options),
        user_(std::move(user)),
        lock_(std::make_shared<detail::PathLock>(store_.folder(), store_.folder() / detail::lock_suffix)) {
    detail::require_at_least("Checkpoints' every_steps", options.every_steps, 0);
    detail::require_at_least("Checkpoints' every_epochs", options.every_epochs, 0);
    detail::require_at_least("Checkpoints' keep", options.keep, 0);
    if (options.best) best_.emplace(*options.best);
  }

  /// Lists the checkpoints that this process sees, whole or damaged, newest first. Throws if the folder
  /// cannot be read.
  [[nodiscard]] std::vector<std::filesystem::path> list() const { return store_.list(); }

  /// Saves, and then prunes. If it cannot save, it changes nothing. While gradients are not finite it does
  /// not prune, so the last checkpoints from before a divergence stay.
  void save(const detail::Replica& replica, Count step) const {
    detail::require_at_least("a checkpoint's step", step, 0);
    save_as(detail::CheckpointStore::name_of(step), replica);
    const bool failing =
        detail::on_any_rank(replica.world, "checkpoints", replica.parameters.status().failed_steps > 0);
    detail::on_rank_0(replica.world, "checkpoints", [&, this] {
      set_aside(replica.world, store_.later_than(step));
      store_.prune(failing ? 0 : static_cast<std::size_t>(options_.keep));
    });
  }

  /// Loads the newest whole checkpoint, with a warning for each damaged one, and returns its path. Without
  /// any other, it loads "best". It returns nothing if there is no checkpoint at all, and throws if all are
  /// damaged or if one cannot be read.
  // NOLINTNEXTLINE(modernize-use-nodiscard)
  std::optional<std::filesystem::path> resume(const detail::Replica& replica) const {
    detail::RootIo root(replica.world, "resume");
    detail::Packet paths;
    root.attempt([&] {
      for (const detail::Path& path : list()) paths.put_all(path.native());
      if (!paths.exhausted()) return;
      const detail::Path best = store_.place_of(best_name);
      if (detail::is_taken(best)) paths.put_all((store_.folder() / best_name).native());
    });
    for (paths = root.share_result(std::move(paths)); !paths.exhausted();) {
      const detail::Path path = paths.take_all();
      try {
        load(path, replica, user_);
        return path;
      } catch (const DamagedFile&) {
        if (paths.exhausted()) throw;
        if (replica.world.rank() == 0)
          replica.world.channel().warn(
              detail::text(detail::cause_of(std::current_exception()), " Trying the checkpoint before it."));
      }
    }
    return std::nullopt;
  }

  void on_start(Run& run) override {
    saved_ = run.position();
    has_lock_ = ends_within_epoch_ = false;
    lock(run.world());
    detail::on_rank_0(run.world(), "checkpoints", [&, this] {
      std::vector<detail::Path> others = store_.later_than(saved_.step == 0 ? -1 : saved_.step);
      if (best_) best_->forget();
      const detail::Path best = store_.place_of(best_name), whole = store_.folder() / whole_best_name;
      if (saved_.step == 0 || (best_ && !recall(detail::is_taken(whole) ? whole : best)))
        std::ranges::copy_if(std::array{best, whole}, std::back_inserter(others), detail::is_taken);
      set_aside(run.world(), others);
    });
    if (best_)
      best_->visit_state([&](const State& state) { run.world().broadcast(state.values.bytes(), 0); });
  }

  void on_step(Run& run, const StepReport& report) override {
    save_if(run, is_due(report.step, options_.every_steps));
  }

  [[nodiscard]] bool talks_at(std::int64_t step) const override { return is_due(step, options_.every_steps); }

  /// An epoch that was cut short may be the best of a run that ends there. The record still covers only whole
  /// epochs, and their best checkpoint is kept, so that a longer run can go on as if nothing had been cut.
  void on_epoch(Run& run, const EpochReport& report) override {
    std::optional<BestSoFar> offered = best_;
    bool better = false;
    try {
      better = offered && offered->offer(report);
    } catch (const InvalidArgument&) {  // A metric's name is wrong, which should not cost the epoch.
      save_if(run, true);
      throw;
    }
    withdraw_partial_best(run.world());
    ends_within_epoch_ = !report.whole;
    if (better && report.whole) best_ = offered;
    if (better) save_as(best_name, run, !report.whole);
    save_if(run, is_due(report.epoch, options_.every_epochs));
  }

  void on_end(Run& run) override {
    save_if(run, run.position() != saved_);
    has_lock_ = false;
    lock_->release();
  }

  void visit_state(StateVisitor visit) override {
    if (best_) best_->visit_state(visit);
  }
  [[nodiscard]] bool goes_last() const override { return true; }

 private:
  static constexpr const char* best_name = "best";
  /// Holds the best whole epoch while "best" holds an epoch that was cut short.
  static constexpr const char* whole_best_name = "best-whole-epoch";

  static bool is_due(std::int64_t number, std::int64_t every) { return every > 0 && number % every == 0; }

  void lock(AnyBackend& world) const {
    detail::on_rank_0(world, "checkpoints", [&] {
      if (has_lock_) return lock_->renew();
      if (const auto warning = lock_->acquire()) world.channel().warn(*warning);
    });
    has_lock_ = true;
  }

  /// Saves under `name`. Anything else that has that name is moved away only once the save has succeeded.
  void save_as(const std::string& name, const detail::Replica& replica, bool keep_whole_best = false) const {
    const detail::Path path = store_.folder() / name;
    lock(replica.world);
    bool in_the_way = false;
    detail::on_rank_0(replica.world, "checkpoints", [&] {
      const detail::Path place = store_.place_of(name);
      in_the_way = detail::is_taken(place) &&
                   (keep_whole_best || detail::is_link(place) || !detail::holds_checkpoint(place));
    });
    gradwire::save(in_the_way ? store_.staged() : path, replica, user_);
    detail::on_rank_0(replica.world, "checkpoints", [&, this] {
      if (!in_the_way) return;
      keep_whole_best ? detail::rename_path(store_.place_of(name), store_.folder() / whole_best_name)
                      : set_aside(replica.world, {store_.place_of(name)});
      detail::rename_path(store_.staged(), path);
    });
  }

  /// Reads the record of the best epoch from the best checkpoint, which may be newer than the resumed one.
  bool recall(const detail::Path& best) try {
    if (!best_ || !detail::holds_checkpoint(best)) return false;
    const detail::SafetensorsReader file(best / detail::state_file);
    bool found = false;
    best_->visit_state([&](const State& state) {
      const detail::StoredArray* array = file.find(detail::text("trainer/", state.name));
      found = array != nullptr && array->bytes.size() == state.values.bytes().size();
      if (found) file.read(*array, 0, state.values);
    });
    return found;
  } catch (const DamagedFile&) {
    return false;
  }

  /// If "best" holds a partial epoch that the run has since gone on with, this puts back the best whole
  /// epoch, or removes "best" if there is none.
  void withdraw_partial_best(AnyBackend& world) {
    if (!best_ || ends_within_epoch_) return;
    bool has_record = false;
    best_->visit_state([&](const State& state) {
      has_record =
          std::ranges::any_of(state.values.bytes(), [](std::byte byte) { return byte != std::byte(); });
    });
    detail::on_rank_0(world, "checkpoints", [&] {
      if (detail::is_taken(store_.folder() / whole_best_name))
        return store_.replace(best_name, whole_best_name);
      if (!has_record) store_.remove(best_name);
    });
  }

  void save_if(Run& run, bool due) {
    if (!due) return;
    save(run, run.position().step);
    saved_ = run.position();
    withdraw_partial_best(run.world());
  }

  void set_aside(const AnyBackend& world, const std::vector<detail::Path>& others) const {
    if (others.empty()) return;
    world.channel().warn(detail::text("checkpoints that this run does not come from were moved to ",
                                      detail::quoted_path(store_.set_aside(others)), "."));
  }

  detail::CheckpointStore store_;
  CheckpointOptions options_;
  UserState user_;
  std::shared_ptr<detail::PathLock> lock_;
  mutable bool has_lock_ = false;  ///< Is true on all ranks once their rank 0 has got the lock.
  std::optional<BestSoFar> best_;  ///< The record of the whole epochs.
  bool ends_within_epoch_ = false;
  Position saved_;
};

}  // namespace gradwire
