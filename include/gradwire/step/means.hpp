#pragma once

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "gradwire/core/state.hpp"
#include "gradwire/step/compression.hpp"
#include "gradwire/step/packing.hpp"

namespace gradwire::detail {

/// Takes each bucket through its exchange, and knows where the mean then lies. That is the gradient's own
/// memory, unless this rank has none or it is of another type than `T`.
template <Real T, Device D>
class Means {
 public:
  GRADWIRE_COLD Means(const TensorTable& table, Compression<T, D> compression, Ownership ownership,
                      const SyncOptions& options, const Channel& world)
      : table_(&table),
        compression_(std::move(compression)),
        buckets_(compression_.plan(table, options, world)),
        ownership_(ownership),
        seed_(options.seed),
        rank_(world.rank()),
        equal_weights_(static_cast<std::size_t>(world.size()), 1.0 / world.size()),
        active_(buckets_.size()),
        homes_(table.parameters().size()),
        spares_(homes_.size()) {}

  GRADWIRE_COLD void provide_feedback(const D& device, const SyncOptions& options) {
    for (const Bucket& bucket : buckets_)
      feedback_.push_back(compression_.feedback_for(device, *table_, bucket, options));
    if (has_feedback()) inflow_limit_ = InflowLimit(options.clip_norm);
  }

  void submit(Channel& channel, D& device, Round& round, std::size_t index, Findings* findings) {
    const Bucket& bucket = buckets_[index];
    active_[index] = round.take_attendance(channel, bucket) ? 1 : 0;
    if (!active(index)) return;
    const std::span<T> in_place = find_in_place(device, bucket);
    const auto packed = device.template scratch<T>(in_place.empty() ? bucket.count : 0);
    const std::span<T> values = in_place.empty() ? packed.span() : in_place;
    for (const Member& member : bucket.members) {
      if (round.gradient(member.slot).empty()) device.zero(std::as_writable_bytes(member.range.of(values)));
    }
    repack(device, Way::pack, bucket, {0, bucket.count}, values,
           [&](std::size_t slot) { return round.gradient(slot); });

    if (inflow_limit_.enabled()) accumulate_squares(device, &findings->gradient_squares, read_only(values));

    Submission<T, D> job{channel,
                         device,
                         round,
                         bucket,
                         table_->parameters(),
                         feedback_[index],
                         round.weights(),
                         steps_,
                         derive(seed_, steps_, rank_, index),
                         values,
                         findings};
    if (const auto& correction = compression_.traits.correction) add_velocity(job, *correction);
    bucket.compressed ? compression_.exchange->average(job) : average_dense(job, ownership_);

    if (!in_place.empty()) return;
    repack(device, Way::unpack, bucket, owned(bucket), values,
           [&](std::size_t slot) { return round.used(slot) ? View(find_home(device, slot)) : View(); });
  }

  /// The step has been applied.
  void commit(const D& device, const Verdict& verdict) {
    for (std::size_t i = 0; i < buckets_.size(); ++i) {
      if (active(i)) feedback_[i].commit(device, verdict.admitted);
    }
    inflow_limit_.follow(verdict.inflow);
    ++steps_;
  }

  void stop_sharding() { ownership_ = Ownership::gathered; }

  GRADWIRE_COLD void visit_state(StateVisitor visit) {
    visit(loose_state("step", std::span(&steps_, 1)));
    if (has_feedback()) inflow_limit_.visit_state(visit, Spread::same);
    for (std::size_t i = 0; i < buckets_.size(); ++i) {
      const Feedback& feedback = feedback_[i];
      Range basis;
      for (const Member& member : buckets_[i].members) {
        const Tensor& tensor = table_->parameters()[member.slot];
        const auto show = [&](std::string_view name, const Carry& carry, Range range, Spread spread) {
          if (carry.enabled()) visit({tensor.name, name, 0, range.of(carry.current()), true, spread});
        };
        basis = {basis.end, basis.end + compression_.basis_length(tensor)};
        show("residual", feedback.residual, member.range, Spread::averaged);
        show("velocity", feedback.velocity, member.range, Spread::averaged);
        show("basis", feedback.basis, basis, Spread::same);
      }
    }
  }

  [[nodiscard]] const Compression<T, D>& compression() const { return compression_; }
  [[nodiscard]] std::int64_t steps() const { return steps_; }
  [[nodiscard]] double inflow_ceiling() const { return inflow_limit_.ceiling(); }
  [[nodiscard]] std::span<const Bucket> buckets() const { return buckets_; }
  [[nodiscard]] const Feedback& feedback(std::size_t bucket) const { return feedback_[bucket]; }
  /// Whether, in this step, some rank has a gradient for some of its tensors.
  [[nodiscard]] bool active(std::size_t bucket) const { return active_[bucket] != 0; }
  [[nodiscard]] bool sharded() const { return ownership_ == Ownership::sharded && ranks() > 1; }
  [[nodiscard]] Partition shares(const Bucket& bucket) const { return shares_of<T>(bucket, ranks()); }
  /// The part of a bucket whose mean this rank has.
  [[nodiscard]] Range owned(const Bucket& bucket) const {
    return sharded() && !bucket.compressed ? shares(bucket)[rank_] : Range{0, bucket.count};
  }
  /// Of a tensor that is used in this step, and as long as that tensor.
  [[nodiscard]] std::span<T> of(std::size_t slot) const { return homes_[slot]; }

 private:
  [[nodiscard]] int ranks() const { return static_cast<int>(equal_weights_.size()); }

  [[nodiscard]] bool has_feedback() const {
    return std::ranges::any_of(feedback_, [](const Feedback& feedback) {
      return feedback.residual.enabled() || feedback.velocity.enabled();
    });
  }

  /// The bucket's homes as one array, if they lie end to end. A GPU refuses calls that span two allocations.
  std::span<T> find_in_place(const D& device, const Bucket& bucket) {
    if (bucket.members.size() == 1) return find_home(device, bucket.members[0].slot);
    if (!std::same_as<D, Host>) return {};
    const T* end = nullptr;
    for (const Member& member : bucket.members) {
      const View gradient = table_->parameters()[member.slot].gradient;
      if (gradient.empty() || !gradient.holds<T>()) return {};
      const std::span<T> home = find_home(device, member.slot);
      if (end != nullptr && home.data() != end) return {};
      end = home.data() + home.size();
    }
    return {of(bucket.members[0].slot).data(), bucket.count};
  }

  std::span<T> find_home(const D& device, std::size_t slot) {
    const Tensor& tensor = table_->parameters()[slot];
    if (!tensor.gradient.empty() && tensor.gradient.holds<T>()) return homes_[slot] = tensor.gradient.as<T>();
    if (spares_[slot].empty()) spares_[slot] = device.template allocate<T>(tensor.weights.size());
    return homes_[slot] = spares_[slot].span();
  }

  /// The velocity holds weighed gradients, so the exchange must not weigh them again.
  void add_velocity(Submission<T, D>& job, const Correction& correction) const {
    const Carry& velocity = job.feedback.velocity;
    const auto factor = static_cast<T>(job.own_weight() * ranks());
    job.for_runs({0, job.values.size()}, [&](Range run, bool used) {
      used ? correct_momentum(job.device, job.values, factor, correction, velocity, run)
           : velocity.keep(job.device, run);
    });
    job.weights = equal_weights_;
  }

  const TensorTable* table_;
  Compression<T, D> compression_;
  std::vector<Bucket> buckets_;
  Ownership ownership_;
  std::uint64_t seed_;
  int rank_;
  std::vector<double> equal_weights_;
  std::vector<Feedback> feedback_;
  InflowLimit inflow_limit_;
  std::vector<char> active_;
  std::vector<std::span<T>> homes_;
  std::vector<Buffer<T>> spares_;
  std::int64_t steps_ = 0;  ///< Those that were applied.
};

}  // namespace gradwire::detail
