#pragma once

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <memory>
#include <vector>

#include "gradwire/compress/dense.hpp"
#include "gradwire/compress/power_sgd.hpp"
#include "gradwire/step/block_exchange.hpp"
#include "gradwire/step/low_rank_exchange.hpp"
#include "gradwire/step/setup.hpp"
#include "gradwire/step/sparse_exchange.hpp"

namespace gradwire::detail {

/// A checked codec and the exchange that suits it. No other exchange is compiled.
template <Real T, Device D>
struct Compression {
  CodecTraits traits;
  std::size_t sample_bytes;
  std::unique_ptr<Exchange<T, D>> exchange;  ///< None for `Dense`.

  template <Codec<D> C>
  GRADWIRE_COLD Compression(const C& codec, int ranks)
      : traits(traits_of(codec)), sample_bytes(codec.max_bytes(1 << 20)) {
    if constexpr (std::same_as<C, BasicAnyCodec<D>>) {
      if (traits.low_rank) {
        exchange = std::make_unique<LowRankExchange<T, D>>(*traits.low_rank);
      } else if (traits.block == 0) {
        exchange = std::make_unique<SparseExchange<T, D>>(codec, ranks);
      } else if (!traits.identity) {
        exchange = std::make_unique<BlockExchange<T, D>>(codec);
      }
    } else if constexpr (std::same_as<C, PowerSgd>) {
      exchange = std::make_unique<LowRankExchange<T, D>>(traits.low_rank.value());
    } else if constexpr (FixedSize<C>) {
      static_assert(C::fixed_block > 0, "a codec's fixed_block is a constant above 0");
      exchange = std::make_unique<BlockExchange<T, D>>(codec);
    } else if constexpr (!std::same_as<C, Dense>) {
      exchange = std::make_unique<SparseExchange<T, D>>(codec, ranks);
    }
  }

  /// Within one host messages are cheap, and it pays to pack no more than stays in the cache.
  GRADWIRE_COLD [[nodiscard]] std::vector<Bucket> plan(const TensorTable& table, const SyncOptions& options,
                                                       const Channel& world) const {
    validate(options, traits);
    const std::size_t limit = static_cast<std::size_t>(options.bucket_bytes) / sizeof(T);
    const bool in_cache = std::same_as<D, Host> && !world.spans_hosts();
    return plan_buckets(table.parameters(), limit,
                        in_cache ? std::min(limit, (512 << 10) / sizeof(T)) : limit,
                        [&](const Tensor& tensor) {
                          return exchange && tensor.options.compress &&
                                 tensor.weights.size() >= static_cast<std::size_t>(options.dense_below) &&
                                 (!traits.low_rank || gains_from(*traits.low_rank, matrix_of(tensor)));
                        });
  }

  /// Under momentum correction dense buckets have a velocity too, so that all gradients mean the same.
  GRADWIRE_COLD [[nodiscard]] Feedback feedback_for(const D& device, const TensorTable& table,
                                                    const Bucket& bucket, const SyncOptions& options) const {
    Feedback feedback;
    if (traits.correction) feedback.velocity = Carry(device, bucket.count);
    if (!bucket.compressed) return feedback;
    if (options.feedback.value_or(traits.feedback)) feedback.residual = Carry(device, bucket.count);
    std::size_t basis = 0;
    for (const Member& member : bucket.members) basis += basis_length(table.parameters()[member.slot]);
    if (basis > 0) feedback.basis = Carry(device, basis);
    return feedback;
  }

  [[nodiscard]] std::size_t basis_length(const Tensor& tensor) const {
    return traits.low_rank ? traits.low_rank->rank * matrix_of(tensor).columns : 0;
  }
};

}  // namespace gradwire::detail
