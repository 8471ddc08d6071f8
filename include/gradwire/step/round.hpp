#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "gradwire/comm/channel.hpp"
#include "gradwire/core/checks.hpp"
#include "gradwire/step/buckets.hpp"
#include "gradwire/step/options.hpp"

namespace gradwire::detail {

/// An optimizer's settings, as ranks compare them at every step.
struct OptimizerPrint {
  std::uint64_t hash = 0;
  float lr = 0;
};

GRADWIRE_COLD inline std::string optimizers_differ(int rank, float lr, int other, float other_lr) {
  return text("ranks disagree on the optimizer: rank ", rank, " has lr ", lr, ", rank ", other,
              lr == other_lr ? " has that too, but computes another update" : text(" has lr ", other_lr),
              ".\nUse the same optimizer and settings on every rank.");
}

inline void validate(const StepOptions& options) {
  if (options.samples < 0 || options.samples > (std::int64_t{1} << 40)) {
    throw InvalidArgument(
        text("a step's samples is ", std::int64_t{options.samples}, ". It must be from 0 to 2^40."));
  }
  require_positive("a step's loss_scale", options.loss_scale);
}

/// What the ranks agree on during one step: at its beginning, and for each bucket. Every
/// rank computes each decision from the same notes in the same order, so all decide alike.
class Round {
 public:
  GRADWIRE_COLD Round(const TensorTable& table, int ranks)
      : table_(&table),
        weights_(static_cast<std::size_t>(ranks)),
        used_(table.parameters().size()),
        flags_(used_.size()) {}

  /// Returns whether there is anything to exchange. A rank that overlaps the exchange with backward has no
  /// `optimizer` yet, since its settings may change until the step.
  bool begin(Channel& channel, const StepOptions& options, std::optional<OptimizerPrint> optimizer) {
    own_samples_ = options.samples;
    const auto has_gradient = [](const Tensor& tensor) {
      return tensor.options.frozen || tensor.gradient.size() == tensor.weights.size();
    };
    const bool complete =
        optimizer && own_samples_ > 0 && std::ranges::all_of(table_->parameters(), has_gradient);
    const OptimizerPrint print = optimizer.value_or(OptimizerPrint{});
    channel.meet(Call("step"), Opening{own_samples_, options.loss_scale, print.hash, print.lr, options.skip,
                                       complete, !optimizer, options.stop});
    stopping_ = any_has(channel, &Opening::stop);

    samples_ = 0;
    all_used_ = overlapped_ = false;
    for (int rank = 0; rank < channel.size(); ++rank) {
      const auto note = channel.note_of<Opening>(rank);
      samples_ += note.samples;
      all_used_ = all_used_ || note.complete;
      overlapped_ = overlapped_ || note.overlaps;
    }
    if (!overlapped_) require_same_optimizer(channel);
    if (any_has(channel, &Opening::skip) || samples_ == 0) return false;
    for (int rank = 0; rank < channel.size(); ++rank) {
      const auto note = channel.note_of<Opening>(rank);
      weights_[static_cast<std::size_t>(rank)] =
          static_cast<double>(note.samples) / static_cast<double>(samples_) / note.loss_scale;
    }
    return true;
  }

  /// After the exchange, ranks that overlapped it add what they did not know before. Returns whether the step
  /// goes on.
  bool close(Channel& channel, const StepOptions& options, OptimizerPrint optimizer) {
    if (!overlapped_) return true;
    channel.meet(Call("step"),
                 Opening{0, 0, optimizer.hash, optimizer.lr, options.skip, false, false, options.stop});
    stopping_ = stopping_ || any_has(channel, &Opening::stop);
    require_same_optimizer(channel);
    return !any_has(channel, &Opening::skip);
  }

  /// Learns which of the bucket's tensors have a gradient on some rank, and returns whether any has. That
  /// takes a message only if every rank lacks some gradient.
  bool take_attendance(Channel& channel, const Bucket& bucket) {
    const std::span<std::uint8_t> flags = std::span(flags_).first(bucket.members.size());
    for (std::size_t i = 0; i < flags.size(); ++i)
      flags[i] = all_used_ || !gradient(bucket.members[i].slot).empty() ? 1 : 0;
    if (!all_used_)
      channel.host().all_reduce(std::as_writable_bytes(flags), reduction_of<std::uint8_t, Op::max>());
    for (std::size_t i = 0; i < flags.size(); ++i) used_[bucket.members[i].slot] = flags[i];
    return std::ranges::find(flags, 1) != flags.end();
  }

  /// On any rank.
  [[nodiscard]] bool overlapped() const { return overlapped_; }
  [[nodiscard]] bool stopping() const { return stopping_; }
  [[nodiscard]] std::int64_t samples() const { return samples_; }
  /// The mean is the sum of the ranks' gradients times these, which also undo each rank's loss scale.
  [[nodiscard]] std::span<const double> weights() const { return weights_; }
  /// This rank's gradient, which is empty if it counts as zeros.
  [[nodiscard]] View gradient(std::size_t slot) const {
    return own_samples_ > 0 ? table_->parameters()[slot].gradient : View();
  }
  [[nodiscard]] bool used(std::size_t slot) const { return used_[slot] != 0; }

 private:
  struct Opening {
    std::int64_t samples;
    double loss_scale;
    std::uint64_t optimizer;
    float lr;
    bool skip;
    bool complete;  ///< It has a gradient for every tensor.
    bool overlaps;
    bool stop;
  };

  static bool any_has(Channel& channel, bool Opening::*flag) {
    bool any = false;
    for (int rank = 0; rank < channel.size(); ++rank) any = any || channel.note_of<Opening>(rank).*flag;
    return any;
  }

  static void require_same_optimizer(Channel& channel) {
    for (int rank = 1; rank < channel.size(); ++rank) {
      if (channel.note_of<Opening>(rank).optimizer != channel.note_of<Opening>(0).optimizer)
        refuse_optimizers(channel, rank);
    }
  }

  GRADWIRE_COLD [[noreturn]] static void refuse_optimizers(Channel& channel, int other) {
    channel.disagree(optimizers_differ(channel.group().world_rank(0), channel.note_of<Opening>(0).lr,
                                       channel.group().world_rank(other),
                                       channel.note_of<Opening>(other).lr));
  }

  const TensorTable* table_;
  std::int64_t own_samples_ = 0;
  std::int64_t samples_ = 0;
  bool all_used_ = false;
  bool overlapped_ = false;
  bool stopping_ = false;
  std::vector<double> weights_;
  std::vector<std::uint8_t> used_;
  std::vector<std::uint8_t> flags_;
};

}  // namespace gradwire::detail
