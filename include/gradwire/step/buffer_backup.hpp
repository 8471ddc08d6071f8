#pragma once

#include <cstring>
#include <memory>
#include <utility>

#include "gradwire/core/parameters.hpp"
#include "gradwire/step/options.hpp"
#include "gradwire/step/tensor_runs.hpp"

namespace gradwire::detail {

struct KeepOrRollBack {
  const ByteRun* runs;
  std::byte* backup;
  const Verdict* verdict;  ///< If it is null, `applied` decides.
  bool applied;
  bool spares_finite;  ///< It rolls back only what is an inf or a NaN.

  GRADWIRE_INLINE void operator()(std::size_t index) const {
    const ByteRun run = runs[index];
    std::byte* const kept = backup + run.offset;
    const bool keeps = verdict != nullptr ? verdict->applied : applied;
    if (!keeps && !spares_finite) return void(std::memcpy(run.first, kept, run.size));
    if (!keeps && run.type == DType::f16) mend<std::uint16_t>(run, kept, 0x7c00);
    if (!keeps && run.type == DType::bf16) mend<std::uint16_t>(run, kept, 0x7f80);
    if (!keeps && run.type == DType::f32) mend<std::uint32_t>(run, kept, infinity_bits);
    if (!keeps && run.type == DType::f64) mend<std::uint64_t>(run, kept, std::uint64_t{0x7ff} << 52U);
    std::memcpy(kept, run.first, run.size);
  }

 private:
  template <class Word>
  GRADWIRE_INLINE static void mend(const ByteRun& run, const std::byte* kept, Word exponent) {
    for (std::size_t at = 0; at < run.size; at += sizeof(Word)) {
      Word word = 0;
      std::memcpy(&word, run.first + at, sizeof word);
      if ((word & exponent) == exponent) std::memcpy(run.first + at, kept + at, sizeof word);
    }
  }
};

template <Device D>
class BufferBackupOn final : public BufferBackup {
 public:
  GRADWIRE_COLD BufferBackupOn(std::shared_ptr<TensorTable> table, D device)
      : table_(std::move(table)),
        device_(std::move(device)),
        runs_(device_, table_->buffers(), bytes_per_thread<D>,
              [this](std::size_t index) { return !table_->buffers()[index].options.frozen; }),
        backup_(device_.template allocate<std::byte>(runs_.bytes())) {}

  void keep() override { conclude(nullptr, true, false); }

  void keep_before_forward() override {
    keep();
    before_forward_ = true;
  }

  /// In a loop of the user's, the backup is from the step before, and the user may have loaded buffers since.
  /// So finite values stay if the buffers have moved, as LibTorch's do in a load, and under a loss scale,
  /// whose overflows are routine and say nothing against forward.
  void conclude(const Verdict* verdict, bool applied, bool scaled) override {
    if (runs_.size() == 0) return;
    table_->follow_buffers();
    const bool spares_finite =
        !std::exchange(before_forward_, false) && (scaled || runs_.have_moved(table_->buffers()));
    device_.for_indices(runs_.size(), KeepOrRollBack{runs_.follow(device_, table_->buffers()), backup_.data(),
                                                     verdict, applied, spares_finite});
  }

 private:
  std::shared_ptr<TensorTable> table_;
  D device_;
  TensorRuns<D> runs_;
  Buffer<std::byte> backup_;
  bool before_forward_ = false;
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

  /// After a step whose result the host knows. Without samples there was no forward to undo, and a gradient
  /// that only came too late had a sound one.
  void conclude(const StepOptions& options, const StepResult& result) const {
    const bool sound = result.applied || result.samples == 0 || (result.drift && result.drift->dropped);
    backup_->conclude(nullptr, sound, options.loss_scale != 1);
    status_->count_step(result.applied, result.grad_norm);
  }

  [[nodiscard]] BufferBackup& buffers() const { return *backup_; }

 private:
  WeightStatus* status_;
  std::shared_ptr<BufferBackup> backup_;
};

}  // namespace gradwire::detail
