#pragma once

#include <cstddef>
#include <numeric>
#include <span>
#include <vector>

#include "gradwire/step/exchange.hpp"

namespace gradwire::detail {

/// Reduce-scatter, in which the ranks' weights are applied as the terms are added, and then all-gather,
/// unless each rank goes on with its own share. With m bytes, a rank sends m (N - 1) / N in each. The
/// receiver weighs, so 16-bit gradients travel as they are.
template <Real T, Device D>
class DenseExchange final : public Exchange<T, D> {
 public:
  GRADWIRE_COLD void attach(StepContext<T, D>& context) override {
    step = &context;
    equal_weights_ = std::vector<double>(static_cast<std::size_t>(step->ranks()), 1.0 / step->ranks());
    terms_ = std::vector<View>(step->plan.buckets().size());
  }

  void submit(std::size_t index) override {
    const Bucket& bucket = step->bucket(index);
    if (can_keep_own()) return keep_own(bucket);
    const Reduction sum = reduction_of(bucket);
    terms_[index] = sum.widens && bucket.members.size() > 1
                        ? View()
                        : step->means.homes_in_one(step->device, bucket, sum.type);
    for (Task task{.item = index, .in_lane = true}; !step->chunk(bucket, task.chunk, &sum).window.empty();
         ++task.chunk) {
      // The first chunk collects the terms of all.
      if (task.chunk == 1) step->channel->device().group().memory().flush();
      const Job job = job_of(task);
      ++step->unreported;
      step->channel->device().scheduler().submit(
          *this, task, job.layout.bytes,
          job.chunk.longest() * (equal_weights_.size() - 1) * size_of(sum.type));
    }
  }

  bool operator()(Task& task) {
    const Bucket& bucket = step->bucket(task.item);
    const Job job = job_of(task);
    const Range own = job.chunk[step->rank()];
    const View terms =
        terms_[task.item].empty() ? View(job.terms.of(task.room), job.sum.type) : terms_[task.item];
    View sums = job.sum.widens ? View(job.sums.of(task.room), dtype_of<T>()) : terms;
    if (job.sum.widens && job.sums.empty() && !job.sums_own)
      sums = step->means.home(step->device, bucket.members[0].slot, dtype_of<T>());
    const View own_sums = job.sums_own ? sums : part_of(sums, own);
    if (task.stage == 0) {
      if (task.chunk == 0 && !task.resumed()) collect(task.item, part_of(terms, {0, bucket.count}), job.sum);
      if (!reduce(task, {terms.bytes(), job.chunk.times(size_of(terms.type())), own_sums.bytes(), job.sum,
                         job.inbox.of(task.room)}))
        return false;
      accumulate_squares<T>(step->device, &step->votes.findings(bucket.tiles.begin)->squares, own_sums);
      --step->unreported;
    }
    if (task.stage == gathers &&
        !step->channel->device().all_gather(task, sums.bytes(), job.chunk.times(size_of(sums.type()))))
      return false;
    if (job.sums_own && !terms_[task.item].empty()) {
      stash(bucket, own, own_sums, terms);
    } else if (scatters()) {
      step->keep_plain(bucket, own, own_sums, sums.type());
    } else {
      step->device.side_by_side(equal_weights_.size(), [&, this](std::size_t rank) {
        const Range part = job.chunk[static_cast<int>(rank)];
        step->keep_plain(bucket, part, part_of(sums, part), sums.type());
      });
    }
    return true;
  }

 private:
  using Exchange<T, D>::step;

  static constexpr int gathers = 1, done = 2;

  /// What a task works on, and the pieces of its room.
  struct Job {
    Reduction sum;
    Chunk chunk;
    bool sums_own;  ///< Of 16-bit gradients, it needs the float sums of its own shard alone.
    RoomLayout layout{};
    Range terms{}, sums{}, inbox{};
  };

  // The ranks of a host only sum here, and each goes on with its share.
  [[nodiscard]] Ownership ownership() const {
    return step->per_host() ? Ownership::sharded : step->ownership;
  }
  [[nodiscard]] bool scatters() const { return step->per_host() || step->sharded(); }
  [[nodiscard]] bool corrects() const { return !step->per_host() && step->codec.correction; }

  [[nodiscard]] Job job_of(const Task& task) const {
    const Bucket& bucket = step->bucket(task.item);
    const Reduction sum = reduction_of(bucket);
    const bool packs = terms_[task.item].empty();
    Job job{sum, step->chunk(bucket, task.chunk, &sum), sum.widens && scatters()};
    const std::size_t sums =
        job.sums_own ? job.chunk[step->rank()].size() : (sum.widens && packs ? bucket.padded_count : 0);
    job.terms = job.layout.add(packs ? bucket.padded_count * size_of(sum.type) : 0);
    job.sums = job.layout.add(sums * sizeof(T));
    Collectives& on = step->channel->device();
    job.inbox =
        job.layout.add(on.route().room_bytes(on.group(), {{}, job.chunk.times(size_of(sum.type)), {}, sum}));
    return job;
  }

  /// Under momentum correction the terms are velocities, which have been weighed already. A mean that goes
  /// back into 16-bit gradients is rounded at once, unless weights above 1 could carry it out of their range.
  [[nodiscard]] Reduction reduction_of(const Bucket& bucket) const {
    if (corrects()) return wide_sum(equal_weights_);
    const std::span<const double> weights = step->agreement.weights();
    const std::optional<DType> narrow =
        step->agreement.narrow_type(step->tensor(bucket.members[0].slot).weights.type());
    Collectives& on = step->channel->device();
    if (!narrow || step->ranks() == 1 || on.route().sums_by_host(on.group())) return wide_sum(weights);
    const bool rounds = ownership() == Ownership::replicated &&
                        std::accumulate(weights.begin(), weights.end(), 0.0) < 1 + 1e-9;
    return weighted_sum<T>(*narrow, !rounds, weights);
  }

  /// NCCL is fastest with a plain sum. That has no weights, so each rank weighs its own terms.
  [[nodiscard]] Reduction wide_sum(std::span<const double> weights) const {
    const Reduction plain = weighted_sum<T>(dtype_of<T>(), false, {});
    return step->channel->device().is_native(plain) ? plain : weighted_sum<T>(dtype_of<T>(), false, weights);
  }

  /// Fills `terms` with this rank's gradients, as `sum` needs them.
  void collect(std::size_t index, View terms, const Reduction& sum) const {
    const Bucket& bucket = step->bucket(index);
    const double own_weight = corrects() ? equal_weights_[0] : step->own_weight();
    const auto weight = static_cast<T>(sum.weights.empty() ? own_weight : 1);
    const bool weighs_last = step->inflow_limit.enabled() || corrects();
    repack<T>(
        step->device, Way::pack, bucket, {0, bucket.count}, terms,
        [&](std::size_t slot) {
          const View gradient = step->agreement.gradient(slot);
          if (gradient.empty() || gradient.type() == terms.type() || terms.holds<T>()) return gradient;
          throw InvalidArgument(text("the gradient of tensor ", in_quotes(step->tensor(slot).name),
                                     " got another type after begin. Rebind it before begin."));
        },
        weighs_last ? 1 : weight);
    if (step->inflow_limit.enabled())
      accumulate_squares<T>(step->device, &step->votes.findings(bucket.tiles.begin)->gradient_squares, terms);
    const auto factor = static_cast<T>(step->own_weight() * step->ranks());
    if (corrects()) {
      bucket.for_members(step->device, {0, bucket.count}, [&, this](const Member& member, Range run) {
        if (step->agreement.used(member.slot))
          step->feedback[index].add_momentum(step->device, run.of(terms.as<T>()), factor, run);
      });
    }
    if (weighs_last && weight != 1) convert<T>(step->device, terms.as<T>(), terms.as<T>(), weight);
  }

  /// The first stage of a task. Once it is done, it sets the next.
  bool reduce(Task& task, const Scatter& job) const {
    Collectives& on = step->channel->device();
    const std::span<std::byte> all(const_cast<std::byte*>(job.input.data()), job.input.size());
    int next = done;
    if (step->ranks() == 1) {
      convert<T>(step->device, elements_in<T>(job.output), elements_in<T>(job.output),
                 static_cast<T>(job.reduction.weights[0]));
    } else if (ownership() == Ownership::replicated && on.is_native(job.reduction)) {
      if (!on.all_reduce(task, all.first(job.bytes.shares.count), job.reduction, {})) return false;
    } else {
      if (!on.route().reduce_scatter(on.group(), task, job)) return false;
      if (!scatters()) next = gathers;
    }
    task.stage = next;
    return true;
  }

  /// Keeps the float mean of a shard in the memory of its 16-bit gradients. Of each pair of tiles, one goes
  /// where this rank's own terms for both were, and the other where the next rank's were.
  void stash(const Bucket& bucket, Range own, View sums, View terms) const {
    const Range tiles = step->plan.tiles_in(bucket, own);
    step->device.side_by_side(tiles.size(), [&, this](std::size_t i) {
      const std::size_t number = tiles.begin + i;
      const Range range = step->tile(number).range;
      const std::size_t at = range.begin - bucket.shares[step->rank()].begin, pair = 2 * bucket.tile_length;
      const Range free =
          bucket.shares[(step->rank() + (at % pair == 0 ? 0 : 1)) % step->ranks()].chunk(at / pair, pair);
      step->means.stash(step->device, number, part_of(sums, range.within(own)), true,
                        part_of(terms, free).bytes());
    });
  }

  /// A rank alone has its mean in its gradients already.
  [[nodiscard]] bool can_keep_own() const {
    return step->ranks() == 1 && !corrects() && !step->inflow_limit.enabled();
  }

  void keep_own(const Bucket& bucket) const {
    const auto weight = static_cast<T>(step->own_weight());
    bucket.for_members(step->device, {0, bucket.count}, [&, this](const Member& member, Range /*run*/) {
      if (!step->agreement.used(member.slot)) return;
      View values = step->agreement.gradient(member.slot);
      if (ownership() == Ownership::gathered) {
        const View home = step->means.home(step->device, member.slot, dtype_of<T>());
        widen(step->device, std::exchange(values, home), home.as<T>());
      }
      step->means.point_at(bucket, member, member.range, values, weight);
    });
    step->for_each_mean(bucket.tiles, [&](D& worker, std::size_t tile, const Member& /*member*/,
                                          Range /*run*/, std::span<T> mean) {
      if (step->means[tile].ready()) convert<T>(worker, mean, mean, weight);
      accumulate_squares(worker, &step->votes.findings(tile)->squares, read_only(mean));
    });
  }

  std::vector<double> equal_weights_;
  std::vector<View>
      terms_;  ///< Of each bucket in this step, or empty if they are packed into the room of its task.
};

}  // namespace gradwire::detail
