#pragma once

#include <algorithm>
#include <charconv>
#include <cstdint>
#include <exception>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "gradwire/io/load.hpp"
#include "gradwire/train/early_stopping.hpp"

namespace gradwire {

struct CheckpointOptions {
  Count every_steps = 0;  ///< 0 for never, as with the next.
  Count every_epochs = 1;
  Count keep = 2;  ///< So many of the newest, or 0 for all.
  std::optional<Watch> best{};
};

/// A run's checkpoints in one folder on rank 0: "step-000000120" and so on, and "best". As a callback it
/// saves when its options say, and when `fit` returns. All ranks call `save` and `resume` together.
class Checkpoints : public Callback {
 public:
  explicit Checkpoints(std::filesystem::path folder, const CheckpointOptions& options = {},
                       UserState user = {})
      : folder_(std::move(folder)), options_(options), user_(std::move(user)) {
    detail::require_at_least("Checkpoints' every_steps", options.every_steps, 0);
    detail::require_at_least("Checkpoints' every_epochs", options.every_epochs, 0);
    detail::require_at_least("Checkpoints' keep", options.keep, 0);
    if (options.best) best_.emplace(*options.best);
  }

  /// Newest first, as this process sees them.
  [[nodiscard]] std::vector<std::filesystem::path> list() const {
    std::vector<std::filesystem::path> paths;
    for (const auto& entry : by_step()) paths.push_back(entry.second);
    return paths;
  }

  /// Saves, and then prunes.
  void save(const detail::Replica& replica, Count step) const {
    detail::require_at_least("a checkpoint's step", step, 0);
    std::string digits = detail::text(std::int64_t{step});
    digits.insert(0, 9 - std::min<std::size_t>(9, digits.size()), '0');
    save_as(detail::text(prefix, digits), replica);
    detail::on_rank_0(replica.world, "checkpoints", [&] {
      set_aside(replica.world, later_than(step));
      const std::vector<std::filesystem::path> all = list();
      for (auto i = static_cast<std::size_t>(options_.keep); i > 0 && i < all.size(); ++i)
        is_symlink(all[i]) ? void(remove(all[i])) : detail::CheckpointFolder(all[i]).remove();
      for (const detail::Path& entry : detail::entries_of(folder_)) {
        if (entry.extension() == detail::draft_suffix)
          detail::CheckpointFolder(folder_ / entry.stem()).drop_draft();
      }
    });
  }

  /// Loads the newest that is whole, with a warning for each damaged one, and returns its path. It returns
  /// nothing if there is none at all, and throws if all are damaged.
  // NOLINTNEXTLINE(modernize-use-nodiscard)
  std::optional<std::filesystem::path> resume(const detail::Replica& replica) const {
    detail::Clerk clerk(replica.world, "resume");
    detail::Packet paths;
    clerk.attempt([&] {
      for (const detail::Path& path : list()) paths.put_all(path.native());
    });
    for (paths = clerk.report(std::move(paths)); !paths.exhausted();) {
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
    detail::on_rank_0(run.world(), "checkpoints", [&] {
      detail::make_folder(folder_);
      std::vector<detail::Path> others = later_than(saved_.step == 0 ? -1 : saved_.step);
      if (best_) best_->forget();
      if (const detail::Path best = place_of("best");
          detail::is_there(best) && (saved_.step == 0 || (best_ && !recall(best))))
        others.push_back(best);
      set_aside(run.world(), others);
    });
    if (best_)
      best_->visit_state([&](const State& state) { run.world().broadcast(state.values.bytes(), 0); });
  }

  void on_step(Run& run, const StepReport& report) override {
    save_if(run, is_due(report.step, options_.every_steps));
  }

  [[nodiscard]] bool talks_at(std::int64_t step) const override { return is_due(step, options_.every_steps); }

  void on_epoch(Run& run, const EpochReport& report) override {
    bool better = false;
    try {
      better = best_ && best_->offer(report);
    } catch (const InvalidArgument&) {  // A metric's name is wrong, which should not cost the epoch.
      save_if(run, true);
      throw;
    }
    if (better) save_as("best", run);
    save_if(run, is_due(report.epoch, options_.every_epochs));
  }

  void on_end(Run& run) override { save_if(run, run.position() != saved_); }

  void visit_state(StateVisitor visit) override {
    if (best_) best_->visit_state(visit);
  }
  [[nodiscard]] bool goes_last() const override { return true; }

 private:
  static constexpr std::string_view prefix = "step-";

  static bool is_due(std::int64_t number, std::int64_t every) { return every > 0 && number % every == 0; }

  /// A link is never followed: it may lead to another run's checkpoint.
  [[nodiscard]] detail::Path place_of(const detail::Path& name) const {
    return detail::is_there(folder_ / name) ? folder_ / name
                                            : detail::CheckpointFolder(folder_ / name).current();
  }

  void save_as(const std::string& name, const detail::Replica& replica) const {
    const detail::Path path = folder_ / name;
    detail::on_rank_0(replica.world, "checkpoints", [&] {
      if (detail::is_there(path) && (is_symlink(path) || !detail::holds_checkpoint(path)))
        set_aside(replica.world, {path});
    });
    gradwire::save(path, replica, user_);
  }

  /// The best checkpoint may be newer than the one that was resumed, so its own record counts.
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

  void save_if(Run& run, bool due) {
    if (!due) return;
    saved_ = run.position();
    save(run, saved_.step);
  }

  [[nodiscard]] std::map<std::int64_t, detail::Path, std::greater<>> by_step() const {
    std::map<std::int64_t, detail::Path, std::greater<>> found;
    for (const detail::Path& entry : detail::entries_of(folder_)) {
      const std::string name =
          (entry.extension() == detail::retired_suffix ? entry.stem() : entry.filename()).string();
      if (!name.starts_with(prefix) ||
          !(detail::is_there(entry / detail::state_file) || detail::is_there(entry / detail::model_file)))
        continue;
      std::int64_t step = 0;
      const auto [end, error] = std::from_chars(name.data() + prefix.size(), name.data() + name.size(), step);
      if (error == std::errc() && end == name.data() + name.size()) found[step] = folder_ / name;
    }
    return found;
  }

  /// Those are damaged or of another run. A resume would prefer them, and so would pruning.
  [[nodiscard]] std::vector<detail::Path> later_than(std::int64_t step) const {
    std::vector<detail::Path> others;
    for (const auto& [later, path] : by_step()) {
      if (later > step) others.push_back(place_of(path.filename()));
    }
    return others;
  }

  void set_aside(const AnyBackend& world, const std::vector<detail::Path>& others) const {
    if (others.empty()) return;
    const detail::Path aside = detail::unused_path((folder_ / "set-aside-").string());
    detail::make_folder(aside);
    for (const detail::Path& path : others) detail::rename_path(path, aside / path.filename());
    world.channel().warn(detail::text("checkpoints that this run does not come from were moved to ",
                                      detail::quoted_path(aside), "."));
  }

  std::filesystem::path folder_;
  CheckpointOptions options_;
  UserState user_;
  std::optional<BestSoFar> best_;
  Position saved_;
};

}  // namespace gradwire
