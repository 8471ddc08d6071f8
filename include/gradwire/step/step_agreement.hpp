#pragma once

#include <cstddef>
#include <cstdint>
#include <numeric>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "gradwire/comm/channel.hpp"
#include "gradwire/core/algorithms.hpp"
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

/// What ranks agree on before a step's data moves: their weights in the mean, the types in which gradients
/// travel, and which tensors have a gradient on any rank. Every rank computes each decision from the same
/// notes in the same order, so all decide alike.
class StepAgreement {
 public:
  GRADWIRE_COLD StepAgreement(const TensorTable& table, std::span<const Bucket> buckets, int ranks)
      : table_(&table),
        buckets_(buckets),
        weights_(static_cast<std::size_t>(ranks)),
        terms_(weights_.size()),
        used_(table.parameters().size()),
        flags_(weights_.size() * used_.size()) {
    for (const Bucket& bucket : buckets) first_flags_.push_back(first_flags_.back() + bucket.members.size());
    std::iota(terms_.begin(), terms_.end(), 0);
  }

  /// From now on `weights` has only those of some `ranks`, which are one of so many `groups`. The mean is
  /// then that of the groups' sums.
  GRADWIRE_COLD void weigh_among(std::vector<int> ranks, int groups) {
    terms_ = std::move(ranks);
    weights_.resize(terms_.size());
    groups_ = groups;
  }

  /// For an exchange that goes by what other ranks have agreed on, and takes the plain mean. It calls only
  /// these.
  GRADWIRE_COLD void weigh_equally() {
    own_samples_ = 1;
    fill_with(weights_, 1 / static_cast<double>(weights_.size()));
  }
  void set_used(std::size_t slot, bool used) { used_[slot] = used ? std::byte{1} : std::byte{0}; }

  /// Notes the gradients that are bound, before backward if the step `overlaps`. One that is still to come
  /// then has a framework's type for it, and may otherwise have any.
  void survey(bool overlaps) {
    own_flags_ = overlaps ? overlapping : complete;
    own_types_ = 0;
    for (const Tensor& tensor : table_->parameters()) {
      if (tensor.options.frozen || tensor.weights.empty()) continue;
      const DType to_come = table_->framework() != nullptr ? tensor.weights.type() : DType::f32;
      if (tensor.gradient.empty()) own_flags_ &= overlapping;
      if (tensor.gradient.empty() && !overlaps) continue;
      own_types_ |=
          type_bit(tensor.weights.type(), tensor.gradient.empty() ? to_come : tensor.gradient.type());
    }
  }

  /// The step's first flight. Returns whether there is anything to exchange. A rank that overlaps has no
  /// `optimizer` yet, since its settings may change until the step.
  bool open(Channel& channel, const StepOptions& options, OptimizerPrint optimizer) {
    own_samples_ = options.samples;
    all_flags_ = types_ = 0;
    samples_ = 0;
    meet(channel, options, optimizer, own_samples_ > 0 ? own_flags_ : own_flags_ & overlapping);
    if (!overlapped()) require_same_optimizer(channel);
    for (int rank = 0; rank < channel.size(); ++rank) samples_ += channel.note_of<Note>(rank).samples;
    if (skipped() || samples_ == 0) return false;
    for (std::size_t i = 0; i < terms_.size(); ++i) {
      const auto note = channel.note_of<Note>(terms_[i]);
      weights_[i] =
          groups_ * static_cast<double>(note.samples) / static_cast<double>(samples_) / note.loss_scale;
    }
    return true;
  }

  /// After the exchange, ranks that overlapped it add what they did not know before. Returns whether the step
  /// goes on.
  bool close(Channel& channel, const StepOptions& options, OptimizerPrint optimizer) {
    if (!overlapped()) return true;
    meet(channel, options, optimizer, 0);
    require_same_optimizer(channel);
    return !skipped();
  }

  /// Learns which tensors of some buckets have a gradient on any rank. That takes a message only if no rank
  /// is known to have all, and a rank that has all of these need not wait for it.
  void take_attendance(Channel& channel, Range buckets) {
    const Range flags{first_flags_[buckets.begin], first_flags_[buckets.end]};
    const auto row = [&](int rank) {
      return flags.of(std::span(flags_).subspan(static_cast<std::size_t>(rank) * used_.size()));
    };
    const auto for_flags = [&](FunctionRef<void(std::size_t slot, std::size_t flag)> use) {
      std::size_t flag = 0;
      for (const Bucket& bucket : buckets.of(buckets_)) {
        for (const Member& member : bucket.members) use(member.slot, flag++);
      }
    };
    const bool all_used = (all_flags_ & complete) != 0;
    bool lacks = false;
    for_flags([&, this](std::size_t slot, std::size_t flag) {
      used_[slot] = row(channel.rank())[flag] =
          all_used || !gradient(slot).empty() ? std::byte{1} : std::byte{0};
      lacks = lacks || !used(slot);
    });
    if (all_used) return;
    Collectives& host = channel.host();
    const Ticket ticket = host.start_all_to_all([&](int /*to*/) { return row(channel.rank()); }, row);
    if (!lacks && overlapped() && host.group().wire().sends_early()) return;  // `close` finishes the ticket.
    host.group().finish(ticket);
    for (int rank = 0; rank < channel.size(); ++rank)
      for_flags([&](std::size_t slot, std::size_t flag) { used_[slot] |= row(rank)[flag]; });
  }

  /// Whether this rank has a `SkipRule`.
  void set_has_rule(bool has) { has_rule_ = has; }

  /// On any rank.
  [[nodiscard]] bool any_has_rule() const { return (all_flags_ & has_rule) != 0; }
  [[nodiscard]] bool overlapped() const { return (all_flags_ & overlapping) != 0; }
  [[nodiscard]] bool skipped() const { return (all_flags_ & skips) != 0; }
  [[nodiscard]] bool stopping() const { return (all_flags_ & stops) != 0; }
  [[nodiscard]] std::int64_t samples() const { return samples_; }

  /// The mean is the sum of the ranks' gradients times these, which also undo each rank's loss scale.
  [[nodiscard]] std::span<const double> weights() const { return weights_; }

  /// The 16-bit type that all ranks' gradients of weights of some type have, if there is one.
  [[nodiscard]] std::optional<DType> narrow_type(DType weights) const {
    const unsigned found = types_ & (type_bit(weights, DType::f16) * 7U);
    if (found == type_bit(weights, DType::f16)) return DType::f16;
    return found == type_bit(weights, DType::bf16) ? std::optional(DType::bf16) : std::nullopt;
  }

  /// This rank's gradient, which is empty if it counts as zeros.
  [[nodiscard]] View gradient(std::size_t slot) const {
    return own_samples_ > 0 ? table_->parameters()[slot].gradient : View();
  }
  [[nodiscard]] bool used(std::size_t slot) const { return used_[slot] != std::byte{0}; }
  [[nodiscard]] bool uses_any(const Bucket& bucket) const {
    return any_of(bucket.members, [&, this](const Member& member) { return used(member.slot); });
  }

 private:
  /// A rank is `complete` if it has a gradient for every tensor.
  static constexpr unsigned skips = 1, stops = 2, overlapping = 4, complete = 8, has_rule = 16;

  struct Note {
    std::int64_t samples;
    double loss_scale;
    std::uint64_t optimizer;
    float lr;
    std::uint16_t flags, types;
  };

  static unsigned type_bit(DType weights, DType gradient) {
    return 1U << (3 * width_class(weights) + width_class(gradient));
  }

  void meet(Channel& channel, const StepOptions& options, OptimizerPrint optimizer, unsigned flags) {
    flags |= (options.skip ? skips : 0) | (options.stop ? stops : 0) | (has_rule_ ? has_rule : 0);
    channel.meet(Call("step"),
                 Note{options.samples, options.loss_scale, optimizer.hash, optimizer.lr,
                      static_cast<std::uint16_t>(flags), static_cast<std::uint16_t>(own_types_)});
    for (int rank = 0; rank < channel.size(); ++rank) {
      all_flags_ |= channel.note_of<Note>(rank).flags;
      types_ |= channel.note_of<Note>(rank).types;
    }
  }

  static void require_same_optimizer(Channel& channel) {
    for (int rank = 1; rank < channel.size(); ++rank) {
      const auto first = channel.note_of<Note>(0), other = channel.note_of<Note>(rank);
      if (other.optimizer == first.optimizer) continue;
      channel.disagree(optimizers_differ(channel.group().world_rank(0), first.lr,
                                         channel.group().world_rank(rank), other.lr));
    }
  }

  const TensorTable* table_;
  std::span<const Bucket> buckets_;
  std::int64_t own_samples_ = 0, samples_ = 0;
  bool has_rule_ = false;
  unsigned own_flags_ = 0, all_flags_ = 0;
  unsigned own_types_ = 0, types_ = 0;  ///< A `type_bit` for each pair of types that occurs.
  std::vector<double> weights_;
  std::vector<int> terms_;  ///< The ranks whose weights those are.
  int groups_ = 1;
  std::vector<std::byte> used_;   ///< By slot.
  std::vector<std::byte> flags_;  ///< A row for each rank, with its tensors in the order of the buckets.
  std::vector<std::size_t> first_flags_{0};  ///< Of each bucket in such a row, and then the end.
};

}  // namespace gradwire::detail
