#pragma once

#include <cstring>
#include <memory>

#include "gradwire/core/parameters.hpp"
#include "gradwire/sync/options.hpp"
#include "gradwire/sync/tensor_runs.hpp"

namespace gradwire::detail {

struct KeepOrRollBack {
  const ByteRun* runs;
  std::byte* backup;
  const Verdict* verdict;  ///< If it is null, `keeps` decides.
  bool keeps;

  GRADWIRE_INLINE void operator()(std::size_t index) const {
    const ByteRun run = runs[index];
    if (verdict != nullptr ? verdict->applied : keeps) {
      std::memcpy(backup + run.offset, run.first, run.size);
    } else {
      std::memcpy(run.first, backup + run.offset, run.size);
    }
  }
};

template <Device D>
class BufferBackupOn final : public BufferBackup {
 public:
  GRADWIRE_COLD BufferBackupOn(std::shared_ptr<TensorTable> table, D device)
      : table_(std::move(table)),
        device_(std::move(device)),
        runs_(device_, table_->buffers(), bytes_per_thread<D>, false),
        backup_(device_.template allocate<std::byte>(runs_.bytes())) {}

  void keep() override { copy(nullptr, true); }
  void roll_back() override { copy(nullptr, false); }
  void follow(const Verdict* verdict) override { copy(verdict, false); }

 private:
  void copy(const Verdict* verdict, bool keeps) {
    if (runs_.size() == 0) return;
    table_->follow_buffers();
    device_.for_indices(runs_.size(), KeepOrRollBack{runs_.follow(device_, table_->buffers()), backup_.data(),
                                                     verdict, keeps});
  }

  std::shared_ptr<TensorTable> table_;
  D device_;
  TensorRuns<D> runs_;
  Buffer<std::byte> backup_;
};

/// What a step leaves behind in the model beside its weights: buffers, and the count of failed steps.
class StepTraces {
 public:
  /// All syncs of one model share a backup. It takes the buffers as they are now.
  template <Real T, Device D>
  GRADWIRE_COLD explicit StepTraces(const Parameters<T, D>& parameters)
      : status_(&parameters.table()->status()), backup_(status_->buffer_backup.lock()) {
    if (!backup_ || status_->backed_up_buffers != parameters.buffers().size()) {
      status_->buffer_backup = backup_ =
          std::make_shared<BufferBackupOn<D>>(parameters.table(), parameters.device());
      status_->backed_up_buffers = parameters.buffers().size();
    }
    backup_->keep();
  }

  /// After a step whose result the host knows. Without samples there was no forward to undo.
  void conclude(const StepResult& result) const {
    result.applied || result.samples == 0 ? backup_->keep() : backup_->roll_back();
    status_->count_step(result.applied, result.grad_norm);
  }

  [[nodiscard]] BufferBackup& buffers() const { return *backup_; }

 private:
  WeightStatus* status_;
  std::shared_ptr<BufferBackup> backup_;
};

}  // namespace gradwire::detail
