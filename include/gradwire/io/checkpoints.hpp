#pragma once

#include <algorithm>
#include <cstdint>
#include <exception>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "gradwire/io/background_saves.hpp"
#include "gradwire/io/load.hpp"
#include "gradwire/io/swarm_keeper.hpp"

namespace gradwire {

struct CheckpointOptions {
  Count every_steps = 0;  ///< The steps between two saves, or 0 for never.
  /// The epochs between two saves, or 0 for never.
  Count every_epochs = 1;
  Count keep = 2;  ///< The number of newest checkpoints to keep, or 0 for all.
  std::optional<Watch> best{};
  /// A save in the background starts from a copy of what this rank writes, in host memory. Without one,
  /// training waits until the files are written, though not for their sync or their copies on other hosts.
  bool copy_in_memory = true;
};

/// A run's checkpoints in one folder, which each host may have for itself: "step-000000120" and so on, and
/// "best". As a callback it saves in the background when its options say and at the end of `fit`, which waits
/// for that. All ranks call its members together, apart from `list`.
///
/// One job at a time writes to the folder: during a `fit`, or from its first save for as long as this object
/// lives. Another is refused, but may `list` and `resume`.
class Checkpoints : public Callback {
 public:
  explicit Checkpoints(std::filesystem::path folder, const CheckpointOptions& options = {},
                       UserState user = {})
      : keeper_(std::move(folder), static_cast<std::size_t>(options.keep)),
        in_swarm_(keeper_),
        options_(options),
        user_(std::move(user)) {
    detail::require_at_least("Checkpoints' every_steps", options.every_steps, 0);
    detail::require_at_least("Checkpoints' every_epochs", options.every_epochs, 0);
    detail::require_at_least("Checkpoints' keep", options.keep, 0);
    if (options.best) best_.emplace(*options.best);
  }

  /// Lists the checkpoints that this process sees, whole or damaged, newest first. It waits for a save that
  /// is under way, and throws if the folder cannot be read.
  [[nodiscard]] std::vector<std::filesystem::path> list() const {
    if (background_) background_->join();
    return keeper_.store().list();
  }

  /// Saves as `gradwire::save` does, and then prunes. If it cannot save, it changes nothing. While gradients
  /// are not finite it does not prune, so the last checkpoints from before a divergence stay.
  GRADWIRE_COLD void save(const detail::Replica& replica, Count step) const {
    replica.parameters.status().for_saves(&detail::PendingSaves::finish);
    with_part_in(replica, order_for(replica, step), false, [&, this](const detail::SaveOrder& order) {
      detail::ForegroundSave save(replica.among_fixed_ranks(), [this] { return keeper_.place_of_probe(); });
      lock(save.io, save.sites);
      keeper_.finish_commits(save.io, save.sites);
      const auto folder = [&, this] { return keeper_.folder_of(order.first_name()); };
      keeper_.carry_out(order, save.write(user_, folder, order.tenure), save.io, save.sites);
    });
  }

  /// The same in the background, once the save before has ended. Each host keeps its own ranks' state. A
  /// failure is thrown by the next step, and by the next save, load or `wait`.
  void start_save(const detail::Replica& replica, Count step) {
    start(replica, order_for(replica, step), true);
  }

  /// Waits until the last `start_save` is durable on all hosts, or throws its error.
  void wait() {
    if (const auto background = std::exchange(background_, nullptr)) background->finish();
  }

  /// Loads the newest whole checkpoint, with a warning for each damaged one, and returns its path. Without
  /// any other, it loads "best". It returns nothing if no host has a checkpoint at all, and throws if all are
  /// damaged or if rank 0 cannot read its folder. A newcomer to a `Swarm` has nothing to resume.
  // NOLINTNEXTLINE(modernize-use-nodiscard)
  GRADWIRE_COLD std::optional<std::filesystem::path> resume(const detail::Replica& replica) const {
    if (replica.world.is_newcomer()) return std::nullopt;
    replica.parameters.status().for_saves(&detail::PendingSaves::finish);
    auto [leader, names] = find_latest(replica.world);
    while (!names.exhausted()) {
      const detail::Path path = keeper_.store().folder() / names.take_all();
      try {
        detail::load_from(leader, path, replica, user_);
        return path;
      } catch (const DamagedFile&) {
        if (names.exhausted()) throw;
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
    in_swarm_.forget_election();
    may_hold_partial_best_ = best_ && !run.world().is_newcomer();
    if (run.world().is_newcomer()) return;
    if (best_) best_->forget();
    if (!run.world().swarm() || in_swarm_.keeps(run.world())) start_folders(run);
    if (run.world().swarm())
      detail::with_joint_io(run.world(), "save", [this](detail::JointIo& io) { share_best(io); });
  }

  /// A member of a swarm that cannot save leaves the others to it.
  void on_step(Run& run, const StepReport& report) override {
    if (background_ && background_->has_failed()) run.world().swarm() ? wait() : run.stop();
    if (!talks_at(report.step)) return;
    save_run(run, order_for(run, report.step));
    // If the run ends here, ranks that step alone first share their last steps, which the model's file lacks.
    if (!detail::Replica(run)->in_lock_step()) saved_.step = -1;
  }

  [[nodiscard]] bool talks_at(std::int64_t step) const override { return is_due(step, options_.every_steps); }

  /// An epoch that was cut short may be the best of a run that ends there. The record still covers only whole
  /// epochs, and their best checkpoint is kept, so that a longer run can go on as if nothing had been cut.
  void on_epoch(Run& run, const EpochReport& report) override {
    detail::SaveOrder order = order_for(run, run.position().step);
    std::optional<BestSoFar> offered = best_;
    try {
      order.is_best = offered && offered->offer(report);
    } catch (const InvalidArgument&) {  // A metric's name is wrong, which should not cost the epoch.
      save_run(run, order);
      throw;
    }
    if (const std::optional<bool> has_record = take_withdrawal(); has_record && has_lock_) {
      detail::BackgroundSaves& background = prepare(run);
      if (!in_swarm_.tenure().has_ended())
        keeper_.withdraw_partial_best(background.io(), background.sites(), *has_record);
    }
    ends_within_epoch_ = order.is_partial = !report.whole;
    if (order.is_best && report.whole) best_ = offered;
    if (!is_due(report.epoch, options_.every_epochs)) order.step.reset();
    if (order.step || order.is_best) save_run(run, order);
  }

  void on_end(Run& run) override {
    if (run.position() != saved_) save_run(run, order_for(run, run.position().step));
    wait();
    has_lock_ = false;
    keeper_.unlock();
  }

  void visit_state(StateVisitor visit) override {
    if (best_) best_->visit_state(visit);
  }
  [[nodiscard]] bool goes_last() const override { return true; }

  // For gradwire's own use.

  /// Within a `fit`: whether this is the first of the ranks that share its folder.
  [[nodiscard]] bool is_keeper() const {
    return in_swarm_.has_held_election() ? in_swarm_.is_in_charge()
                                         : background_ && background_->sites().keeps();
  }
  /// Whether this is a newcomer to a swarm whose folder was not the run's until its first save.
  [[nodiscard]] bool has_found_other_run() const { return in_swarm_.has_found_other_run(); }

 private:
  static bool is_due(std::int64_t number, std::int64_t every) { return every > 0 && number % every == 0; }

  static detail::SaveOrder order_for(const detail::Replica& replica, Count step) {
    detail::require_at_least("a checkpoint's step", step, 0);
    return {.step = step, .prunes = replica.parameters.status().failed_steps == 0};
  }

  /// Settles, and calls `save` if this rank has a part in it. In a swarm, only keepers do.
  GRADWIRE_COLD void with_part_in(const detail::Replica& replica, detail::SaveOrder order, bool in_background,
                                  detail::FunctionRef<void(const detail::SaveOrder&)> save) const {
    if (replica.world.is_newcomer()) return;  // The members wait for it in a step.
    replica.while_settled([&, this] {
      const auto& swarm = replica.world.swarm();
      replica.require_common_weights("save", in_background && options_.copy_in_memory && !swarm);
      if (!swarm) return save(order);
      if (!in_swarm_.keeps(replica.world)) {
        if (background_) background_->join();
        keeper_.unlock();
        has_lock_ = false;
      } else if (in_swarm_.lock(*swarm, order.step, has_lock_)) {
        has_lock_ = true;
        order.tenure = in_swarm_.tenure();
        order.tenure.exercise(swarm->channel(), [&] { save(order); });
      }
    });
  }

  /// Keepers recall the record of the best epoch, if their folders have one.
  void start_folders(Run& run) {
    const detail::Replica writer = detail::Replica(run).among_fixed_ranks();
    detail::BackgroundSaves& background = prepare(run);
    detail::JointIo& io = background.io();
    keeper_.finish_commits(io, background.sites());
    if (background.sites().keeps()) {
      io.attempt([&, this] {
        std::optional<BestSoFar> found = best_;
        if (keeper_.start_run(run.world().channel(), saved_.step, found)) best_ = found;
        if (run.world().swarm()) in_swarm_.claim(*run.world().swarm());
      });
    }
    share_best(io);
    // To list the state of servers would cost as much as to save it.
    if (options_.copy_in_memory && writer->servers() == nullptr)
      background.touch_room(detail::Contents(writer, user_, background.sites()).bytes());
  }

  /// All ranks get the best of their records, so that no folder's best checkpoint gives way to a worse one.
  void share_best(detail::JointIo& io) {
    detail::Packet own;
    visit_state([&](const State& state) { own.put_all(state.values.bytes()); });
    std::vector<detail::Packet> records = io.share(std::move(own));
    if (!best_) return;
    BestSoFar theirs = *best_;
    best_->forget();
    for (detail::Packet& record : records) {
      if (record.exhausted()) continue;
      theirs.visit_state(
          [&](const State& state) { detail::copy_into(record.take_bytes(), state.values.bytes()); });
      best_->merge(theirs);
    }
  }

  /// Costs a flight only the first time.
  void lock(detail::JointIo& io, const detail::Sites& sites) const {
    if (sites.keeps()) io.attempt([&, this] { keeper_.lock(io.world().channel(), has_lock_); });
    if (!has_lock_) io.share();
    has_lock_ = true;
  }

  /// Returns when no save is under way.
  detail::BackgroundSaves& prepare(const detail::Replica& holder) {
    const detail::Replica replica = holder.among_fixed_ranks();
    detail::WeightStatus& status = replica.parameters.status();
    if (background_) background_->finish();
    if (!background_ || !background_->serves(replica)) {
      background_ = nullptr;
      background_ =
          std::make_shared<detail::BackgroundSaves>(replica, [this] { return keeper_.place_of_probe(); });
      std::erase_if(status.saves, [](const auto& each) { return each.expired(); });
      status.saves.push_back(background_);
    }
    lock(background_->io(), background_->sites());
    return *background_;
  }

  GRADWIRE_COLD void start(const detail::Replica& replica, const detail::SaveOrder& wish, bool tells_steps) {
    if (background_) background_->finish();
    with_part_in(replica, wish, true, [&, this](const detail::SaveOrder& order) {
      const bool copies = options_.copy_in_memory;
      const detail::Replica writer = replica.among_fixed_ranks();
      detail::BackgroundSaves& background = prepare(replica);
      detail::JointIo& io = background.io();
      const detail::Sites& sites = background.sites();
      const auto contents = std::make_shared<detail::Contents>(writer, user_, sites);
      const auto draft = std::make_shared<detail::Draft>(
          io, sites, [&, this] { return keeper_.folder_of(order.first_name()); }, false, order.tenure);
      const auto write = [contents, draft, keeper = keeper_, &io, &sites] {
        keeper.finish_commits(io, sites);
        draft->write(*contents);
      };
      copies ? io.attempt([&] { contents->copy_to(background.room()); }) : write();
      background.tells_steps = tells_steps;
      background.start([write, draft, copies, order, keeper = keeper_, &io, &sites] {
        order.tenure.exercise(io.world().channel(), [&] {
          if (copies) write();
          keeper.carry_out(order, *draft, io, sites);
        });
      });
    });
  }

  void save_run(Run& run, detail::SaveOrder order) {
    if (order.step) order.withdraws = take_withdrawal();
    start(run, order, false);
    if (order.step) saved_ = run.position();
  }

  /// Once in a `fit`, when it has gone beyond a partial epoch that may be the best: whether any whole epoch
  /// has a record.
  std::optional<bool> take_withdrawal() {
    if (!best_ || ends_within_epoch_ || !std::exchange(may_hold_partial_best_, false)) return std::nullopt;
    bool has_record = false;
    best_->visit_state([&](const State& state) {
      has_record =
          std::ranges::any_of(state.values.bytes(), [](std::byte byte) { return byte != std::byte(); });
    });
    return has_record;
  }

  /// Finds the rank whose folder was saved to last, and the names of its checkpoints. Another host's may be
  /// from an earlier job.
  [[nodiscard]] std::pair<int, detail::Packet> find_latest(AnyBackend& world) const {
    std::vector<detail::Packet> folders;
    detail::with_joint_io(world, "resume", [&, this](detail::JointIo& io) {
      detail::Packet own;
      io.attempt([&, this] {
        try {
          own = describe_folder(world.size() > 1);
        } catch (const Error&) {
          if (world.rank() == 0) throw;
        }
      });
      folders = io.share(std::move(own));
    });
    std::pair<int, detail::Packet> latest;
    std::optional<std::size_t> latest_time;
    int rank = 0;
    for (detail::Packet& packet : folders) {
      const auto time = packet.exhausted() ? std::nullopt : std::optional(packet.take<std::size_t>());
      if (time > latest_time) latest = {rank, std::move(packet)};
      latest_time = std::max(latest_time, time);
      ++rank;
    }
    return latest;
  }

  /// The time of the newest checkpoint that opens, if that is `needed`, and then the names. It is empty
  /// without any.
  [[nodiscard]] detail::Packet describe_folder(bool needed) const {
    const detail::CheckpointStore& store = keeper_.store();
    std::vector<detail::Path> paths = list();
    if (paths.empty() && detail::is_taken(store.place_of(detail::best_name)))
      paths.emplace_back(detail::best_name);
    std::size_t time = 0;
    for (auto path = paths.begin(); needed && time == 0 && path != paths.end(); ++path) {
      try {
        time = time_of(detail::SafetensorsReader(store.place_of(path->filename()) / detail::state_file));
      } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a load will say what is wrong
      }
    }
    detail::Packet packet;
    if (!paths.empty()) packet.put(time);
    for (const detail::Path& path : paths) packet.put_all(path.filename().native());
    return packet;
  }

  detail::CheckpointKeeper keeper_;
  mutable detail::SwarmKeeper in_swarm_;
  CheckpointOptions options_;
  UserState user_;
  mutable bool has_lock_ = false;  ///< Is true on all ranks once their keepers have got their locks.
  std::optional<BestSoFar> best_;  ///< The record of the whole epochs.
  bool ends_within_epoch_ = false, may_hold_partial_best_ = false;
  Position saved_;
  std::shared_ptr<detail::BackgroundSaves> background_;
};

}  // namespace gradwire
