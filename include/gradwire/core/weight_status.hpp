#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "gradwire/core/verdict.hpp"

namespace gradwire::detail {

/// A copy of a model's buffers as they were before the step that is under way. Forward changes buffers such
/// as batch-norm statistics, and a step that is not applied must leave no trace in them.
class BufferBackup {
 public:
  virtual ~BufferBackup() = default;

  /// Takes the buffers as they are now.
  virtual void keep() = 0;
  /// The same when forward is next, so that all changes until the step are known to be forward's.
  virtual void keep_before_forward() = 0;

  /// Keeps the buffers if the step was applied, and else rolls them back. `verdict` is in the device's
  /// memory; if it is null, `applied` decides. `scaled` says that the step had a loss scale.
  virtual void conclude(const Verdict* verdict, bool applied, bool scaled) = 0;
};

/// Saves that are written while training goes on.
class PendingSaves {
 public:
  virtual ~PendingSaves() = default;

  /// Waits for the one that is under way.
  virtual void join() = 0;
  /// The same, and throws if it has failed. All ranks call this together, and it throws once.
  virtual void finish() = 0;
  /// Does not wait, and throws a failure that no step has been told of.
  virtual void heed() = 0;
};

/// The mean residual of a codec that a resumed run no longer has. It joins its tensor's next gradient.
struct OwedGradient {
  std::vector<float> values;
  bool added = false;  ///< In the step that is under way.
};

/// What the syncs, files and callbacks that work on one model's tensors must know of each other's work.
struct WeightStatus {
  /// A failure has left the weights partly written.
  bool torn = false;
  /// Ranks are meant to hold the same weights, and that is checked.
  bool checked = true;
  /// An `Evaluator` has put its best weights there, and the ranks have not compared their weights since.
  bool restored_best = false;
  /// The steps since the last applied one whose gradients were not finite.
  std::int64_t failed_steps = 0;
  /// All steps that were counted, by which a `Trainer` sees whether its strategy counts them.
  std::int64_t counted_steps = 0;
  /// By slot: 1 if all of that tensor was loaded, and no strategy has taken that over yet.
  std::vector<std::uint8_t> replaced;
  std::size_t backed_up_buffers = 0;
  /// These two live as long as a sync holds them. The second says whether a queued update has failed.
  std::weak_ptr<BufferBackup> buffer_backup;
  std::weak_ptr<const std::function<bool()>> update_failed;
  std::vector<std::weak_ptr<PendingSaves>> saves;
  std::map<std::size_t, OwedGradient> owed;  ///< By slot.

  /// Calls one member of `PendingSaves` on all.
  void for_saves(void (PendingSaves::*call)()) const {
    for (const auto& each : saves) {
      if (const auto pending = each.lock()) ((*pending).*call)();
    }
  }

  [[nodiscard]] bool whole() const {
    const auto failed = update_failed.lock();
    return !torn && !(failed && (*failed)());
  }

  /// After buffers were written outside a step.
  void keep_buffers() const {
    if (const auto backup = buffer_backup.lock()) backup->keep();
  }

  /// The first thing that a step does. It throws if a save has failed in the background.
  void open_step() {
    for_saves(&PendingSaves::heed);
    for (auto& entry : owed) entry.second.added = false;
  }

  void count_step(bool applied, double norm) {
    ++counted_steps;
    if (applied) failed_steps = 0;
    if (applied) std::erase_if(owed, [](const auto& entry) { return entry.second.added; });
    if (!is_finite(norm)) ++failed_steps;
  }
};

}  // namespace gradwire::detail
