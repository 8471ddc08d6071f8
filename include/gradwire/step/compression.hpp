#pragma once

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <memory>
#include <vector>

#include "gradwire/compress/any_codec.hpp"
#include "gradwire/step/block_exchange.hpp"
#include "gradwire/step/matrix_exchange.hpp"
#include "gradwire/step/owner_exchange.hpp"
#include "gradwire/step/setup.hpp"
#include "gradwire/step/sparse_exchange.hpp"

namespace gradwire::detail {

template <class C>
concept ChainMayGoByOwner = MaySelectByOwner<decltype(C::selector)>;

/// A checked codec and the exchange that suits it, compiled for that codec. No other exchange is compiled.
template <Real T, Device D>
struct Compression {
  CodecTraits traits;
  std::size_t sample_bytes;
  std::unique_ptr<Exchange<T, D>> exchange;  ///< None for `Dense`.

  template <Codec<D> C>
  GRADWIRE_COLD explicit Compression(const C& codec)
      : traits(traits_of(as_codec(codec))), sample_bytes(codec.max_bytes(1 << 20)) {
    if constexpr (std::same_as<C, BasicAnyCodec<D>>) {
      if (traits.rounds > 0) {
        exchange = std::make_unique<MatrixExchange<C, T, D>>(codec);
      } else if (traits.by_owner) {
        exchange = std::make_unique<OwnerExchange<C, T, D>>(codec);
      } else if (traits.block == 0) {
        exchange = std::make_unique<SparseExchange<C, T, D>>(codec);
      } else if (!traits.identity) {
        exchange = std::make_unique<BlockExchange<C, T, D>>(codec);
      }
    } else if constexpr (HasRounds<C>) {
      static_assert(MatrixCodec<C, D>, "a codec with rounds needs all members of a MatrixCodec");
      exchange = std::make_unique<MatrixExchange<C, T, D>>(codec);
    } else if constexpr (FixedSize<C>) {
      static_assert(C::fixed_block > 0, "a codec's fixed_block is a constant above 0");
      exchange = std::make_unique<BlockExchange<C, T, D>>(codec);
    } else if constexpr (!std::same_as<C, Dense>) {
      if constexpr (ChainMayGoByOwner<decltype(as_codec(codec))>) {
        if (traits.by_owner) {
          exchange = std::make_unique<OwnerExchange<decltype(as_codec(codec)), T, D>>(as_codec(codec));
          return;
        }
      }
      traits.block = 0;  // A codec that derives from `Dense` inherits one.
      exchange = std::make_unique<SparseExchange<decltype(as_codec(codec)), T, D>>(as_codec(codec));
    }
  }

  GRADWIRE_COLD [[nodiscard]] bool compresses(const Tensor& tensor, const SyncOptions& options) const {
    return exchange && tensor.options.compress && !tensor.options.frozen && !tensor.weights.empty() &&
           tensor.weights.size() >= static_cast<std::size_t>(options.dense_below) &&
           (traits.rounds == 0 || exchange->factor_length(tensor, 0) > 0);
  }

  GRADWIRE_COLD [[nodiscard]] bool compresses_any(const TensorTable& table,
                                                  const SyncOptions& options) const {
    return std::ranges::any_of(table.parameters(),
                               [&, this](const Tensor& tensor) { return compresses(tensor, options); });
  }

  /// `whole_matrices` is for a `MatrixOptimizer`. With `per_host`, it is the plan of the dense sum among the
  /// `ranks` of one host, whose shares have whole matrices for a `MatrixCodec` too.
  GRADWIRE_COLD [[nodiscard]] Plan plan(const TensorTable& table, const SyncOptions& options, int ranks,
                                        bool whole_matrices, bool per_host) const {
    validate(options, traits);
    // On the host it pays to pack only short dense tensors, and no more together than stay in the cache.
    constexpr bool on_host = std::same_as<D, Host>;
    const std::size_t most = bucket_bytes_on<D>(options) / sizeof(T);
    const BucketLimits limits = on_host
                                    ? BucketLimits{most, std::min(most, (512 << 10) / sizeof(T)), most / 16}
                                    : BucketLimits{most, most, most};
    const auto is_compressed = [&, this](const Tensor& tensor) {
      return !per_host && compresses(tensor, options);
    };
    const auto stays_whole = [&, this](const Tensor& tensor) {
      return (whole_matrices && is_hidden_matrix(tensor)) ||
             (traits.rounds > 0 && compresses(tensor, options));
    };
    return {plan_buckets(table.parameters(), limits, is_compressed, ranks, stays_whole),
            table.parameters(),
            per_host ? Dense::traits() : traits,
            ranks,
            {D::tile_length, cache_line / sizeof(T), !on_host}};
  }
};

}  // namespace gradwire::detail
