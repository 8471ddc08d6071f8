#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <span>
#include <utility>
#include <vector>

#include "gradwire/comm/backend.hpp"
#include "gradwire/core/checks.hpp"
#include "gradwire/core/integer.hpp"
#include "gradwire/core/random.hpp"
#include "gradwire/core/range.hpp"

namespace gradwire {
namespace detail {

/// How many of the samples that are `left` a step of `length` takes. It leaves two for the last step rather
/// than one, on which batch norm fails.
inline std::size_t samples_to_take(std::size_t left, std::size_t length, bool drop_last) {
  return !drop_last && length > 2 && left == length + 1 ? length - 1 : length;
}

}  // namespace detail

struct SamplerOptions {
  Count samples = 0;
  Count batch_size = 1;  ///< The samples of one batch on one rank.
  int rank = 0;
  int ranks = 1;
  Seed seed = 0;
  bool shuffle = true;
  bool drop_last = false;  ///< Leaves out the samples that do not fill a last step.
};

/// Splits the indices of a data set among the ranks, each index once per epoch, with no padding and no
/// message.
///
/// The ranks' batches of one step are together the batch that one rank would get with `ranks` times the batch
/// size. An epoch's last samples go to as few ranks as can hold them, since batch norm fails on a batch of
/// one, and the step before leaves a second sample to a last step that would have only one. So a rank's last
/// two batches may be short, and the last one empty.
class Sampler {
 public:
  explicit Sampler(const SamplerOptions& options)
      : options_(checked(options)), order_(static_cast<std::size_t>(options.samples)) {
    start_epoch(0);
  }

  /// Takes `rank` and `ranks` from a world, whose ranks must stay.
  Sampler(const AnyBackend& world, const SamplerOptions& options) : Sampler(placed_in(world, options)) {}

  /// The order depends on the seed and the epoch alone.
  void start_epoch(std::int64_t epoch) {
    std::iota(order_.begin(), order_.end(), std::size_t{0});
    if (!options_.shuffle) return;
    // The result of std::shuffle would differ between standard libraries.
    const std::uint64_t key = detail::derive(options_.seed, epoch);
    for (std::size_t i = order_.size(); i > 1; --i)
      std::swap(order_[i - 1], order_[detail::mix64(key + i) % i]);
  }

  /// The steps of one epoch, which are the same on every rank.
  [[nodiscard]] std::int64_t steps() const {
    return static_cast<std::int64_t>(options_.drop_last ? order_.size() / global_batch()
                                                        : detail::ceil_div(order_.size(), global_batch()));
  }

  [[nodiscard]] std::span<const std::size_t> batch(std::int64_t step) const {
    if (step < 0 || step >= steps()) return {};
    const std::size_t length = global_batch(), before = static_cast<std::size_t>(step - 1) * length;
    return share_of(step == 0 ? 0 : before + taken_after(before, length), length, options_.ranks,
                    options_.rank);
  }

  /// For gradwire's own use, where steps vary in size. Returns the batch of `rank` after `consumed` samples,
  /// if the first `ranks` ranks take `batch_size` each.
  [[nodiscard]] std::span<const std::size_t> batch_at(Count consumed, Count batch_size, int ranks,
                                                      int rank) const {
    if (rank < 0 || rank >= ranks) return {};
    return share_of(std::min(static_cast<std::size_t>(consumed), order_.size()),
                    static_cast<std::size_t>(batch_size * ranks), ranks, rank);
  }
  [[nodiscard]] std::span<const std::size_t> order() const { return order_; }

 private:
  static SamplerOptions placed_in(const AnyBackend& world, SamplerOptions options) {
    if (world.swarm())
      throw InvalidArgument(
          "a Sampler cannot follow the changing ranks of a Swarm. A Trainer deals among those.");
    options.rank = world.rank();
    options.ranks = world.size();
    return options;
  }

  static const SamplerOptions& checked(const SamplerOptions& options) {
    detail::require_at_least("a Sampler's samples", options.samples, 0);
    detail::require_at_least("a Sampler's batch_size", options.batch_size, 1);
    if (options.rank < 0 || options.rank >= options.ranks) {
      throw InvalidArgument(detail::text("a Sampler got rank ", options.rank, " of ", options.ranks, "."));
    }
    return options;
  }

  [[nodiscard]] std::size_t taken_after(std::size_t consumed, std::size_t length) const {
    return detail::samples_to_take(order_.size() - consumed, length, options_.drop_last);
  }

  [[nodiscard]] std::span<const std::size_t> share_of(std::size_t consumed, std::size_t length, int ranks,
                                                      int rank) const {
    const auto all =
        detail::Range{consumed, order_.size()}.chunk(0, taken_after(consumed, length)).of(std::span(order_));
    const auto takers =
        static_cast<int>(detail::ceil_div(all.size() * static_cast<std::size_t>(ranks), length));
    return rank < takers ? detail::Partition{all.size(), takers}[rank].of(all)
                         : std::span<const std::size_t>();
  }

  [[nodiscard]] std::size_t global_batch() const {
    const std::size_t own = std::min(static_cast<std::size_t>(options_.batch_size), order_.size() + 1);
    return own * static_cast<std::size_t>(options_.ranks);
  }

  SamplerOptions options_;
  std::vector<std::size_t> order_;
};

}  // namespace gradwire
