#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <iterator>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "gradwire/io/checkpoint_store.hpp"
#include "gradwire/io/draft.hpp"
#include "gradwire/io/path_lock.hpp"
#include "gradwire/io/stamps.hpp"
#include "gradwire/train/early_stopping.hpp"

namespace gradwire::detail {

/// What one save does to a run's folder.
struct SaveOrder {
  std::optional<std::int64_t> step;  ///< It becomes the checkpoint of that step, and older ones are pruned.
  bool is_best = false;              ///< It becomes "best".
  bool is_partial = false;           ///< Its epoch was cut short, so the best whole epoch is kept.
  bool prunes = true;
  /// If set, a partial epoch's "best" is withdrawn afterwards. It says whether a whole epoch has a record.
  std::optional<bool> withdraws{};
  Tenure tenure{};

  [[nodiscard]] std::string first_name() const { return step ? CheckpointStore::name_of(*step) : best_name; }
};

/// Makes the changes to a run's folder that the keeper of each site has to make. Copies share the lock.
class CheckpointKeeper {
 public:
  CheckpointKeeper(Path folder, std::size_t keep)
      : store_(std::move(folder)),
        keep_(keep),
        lock_(std::make_shared<PathLock>(store_.folder(), store_.folder() / lock_suffix)) {}

  [[nodiscard]] const CheckpointStore& store() const { return store_; }
  [[nodiscard]] CheckpointFolder folder_of(const std::string& name) const { return {store_.folder(), name}; }
  /// For `Sites`.
  [[nodiscard]] Path place_of_probe() const { return folder_of("folder").path(); }

  /// `again` is for a job that has had the lock before, maybe on another rank.
  void lock(const Channel& channel, bool again) const {
    if (again) return lock_->renew();
    if (const auto warning = lock_->acquire()) channel.warn(*warning);
  }
  void unlock() const { lock_->release(); }

  /// A job that ends between the commits of its sites leaves some with a draft of what the others have
  /// committed. This commits those drafts. All ranks call it together before any draft is dropped or
  /// replaced, and their next `share` throws its error.
  GRADWIRE_COLD void finish_commits(JointIo& io, const Sites& sites) const {
    if (!sites.are_several()) return;
    std::set<std::string> names = sites.from_keepers(io, [this](Packet& own) {
      for (const CheckpointFolder& folder : store_.with_drafts())
        own.put_all(folder.path().filename().string());
    });
    if (names.empty()) return;
    names.insert(whole_best_name);
    const auto key = [](std::string_view name, const std::string& id) { return text(name, "/", id); };
    const std::set<std::string> committed = sites.from_keepers(io, [&, this](Packet& own) {
      for (const std::string& name : names) {
        if (const std::string id = id_in(store_.place_of(name)); !id.empty()) own.put_all(key(name, id));
      }
    });
    sites.on_keepers(io, [&, this] {
      for (const std::string& name : names) {
        const std::string draft = id_in(folder_of(name).draft()), present = id_in(store_.place_of(name));
        if (draft != present && committed.contains(key(name, draft)))
          commit(io.world().channel(), name,
                 name == best_name && committed.contains(key(whole_best_name, present)));
      }
    });
  }

  /// All ranks call this together, once they have written the draft. Nothing is pruned before all sites have
  /// committed.
  GRADWIRE_COLD void carry_out(const SaveOrder& order, Draft& draft, JointIo& io, const Sites& sites) const {
    const Channel& channel = io.world().channel();
    draft.complete();
    if (order.step && order.is_best) draft.copy_to([this] { return folder_of(best_name); });
    draft.seal();
    sites.on_keepers(io, [&, this] {
      if (order.is_best) commit(channel, best_name, order.is_partial);
      if (order.step) commit(channel, order.first_name(), false);
    });
    const bool prunes = !io.share_any(!order.prunes);
    if (!order.step) return;
    sites.on_keepers(io, [&, this] {
      const std::vector<Path> later = store_.later_than(*order.step);
      const std::vector<CheckpointFolder> interrupted = store_.with_drafts();
      order.tenure.require();  // So neither list has anything of the next keeper's.
      set_aside(channel, later);
      store_.prune(prunes ? keep_ : 0);
      for (const CheckpointFolder& folder : interrupted) folder.drop_draft();
    });
    if (order.withdraws) return withdraw_partial_best(io, sites, *order.withdraws);
    io.share();
  }

  /// Sets aside the checkpoints that a run at `step` does not come from. Returns whether it has found a
  /// record for `best`.
  GRADWIRE_COLD bool start_run(const Channel& channel, std::int64_t step,
                               std::optional<BestSoFar>& best) const {
    std::vector<Path> others = store_.later_than(step == 0 ? -1 : step);
    const Path last = store_.place_of(best_name), whole = store_.folder() / whole_best_name;
    const bool recalled = step > 0 && best && recall(is_taken(whole) ? whole : last, *best);
    if (step == 0 || (best && !recalled))
      std::ranges::copy_if(std::array{last, whole}, std::back_inserter(others), is_taken);
    set_aside(channel, others);
    return recalled;
  }

  /// If "best" holds a partial epoch that the run has since gone on with, this puts back the best whole
  /// epoch, or removes "best" if there is none. All ranks call it together. Rank 0's site goes first, since a
  /// load asks the others for the checkpoint that it finds there.
  GRADWIRE_COLD void withdraw_partial_best(JointIo& io, const Sites& sites, bool has_record) const {
    const auto withdraw = [&, this] {
      if (is_taken(store_.folder() / whole_best_name)) return store_.replace(best_name, whole_best_name);
      if (!has_record) store_.remove(best_name);
    };
    if (io.rank() == 0) sites.on_keepers(io, withdraw);
    if (sites.are_several()) io.share();
    if (io.rank() != 0) sites.on_keepers(io, withdraw);
    io.share();
  }

 private:
  /// Anything else that has the name is moved away only now that the save has succeeded.
  void commit(const Channel& channel, const std::string& name, bool keeps_whole_best) const {
    const Path place = store_.place_of(name);
    if (is_taken(place) && keeps_whole_best) rename_path(place, store_.folder() / whole_best_name);
    if (is_taken(place) && (is_link(place) || !holds_checkpoint(place))) set_aside(channel, {place});
    folder_of(name).commit();
  }

  /// Reads the record of the best epoch from the best checkpoint, which may be newer than the resumed one.
  static bool recall(const Path& folder, BestSoFar& best) try {
    if (!holds_checkpoint(folder)) return false;
    const SafetensorsReader file(folder / state_file);
    bool found = false;
    best.visit_state([&](const State& state) {
      const StoredArray* array = file.find(text("trainer/", state.name));
      found = array != nullptr && array->bytes.size() == state.values.bytes().size();
      if (found) file.read(*array, 0, state.values);
    });
    return found;
  } catch (const DamagedFile&) {
    return false;
  }

  void set_aside(const Channel& channel, const std::vector<Path>& others) const {
    if (others.empty()) return;
    channel.warn(text("checkpoints that this run does not come from were moved to ",
                      quoted_path(store_.set_aside(others)), "."));
  }

  CheckpointStore store_;
  std::size_t keep_;
  std::shared_ptr<PathLock> lock_;
};

}  // namespace gradwire::detail
