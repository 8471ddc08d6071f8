#pragma once

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <memory>
#include <utility>

#include "gradwire/compress/dense.hpp"
#include "gradwire/core/algorithms.hpp"
#include "gradwire/step/exchange.hpp"
#include "gradwire/step/setup.hpp"

namespace gradwire::detail {

/// A codec without its type. It says which tensors are compressed, and lays out their buckets.
template <Real T, Device D>
struct CodecPlan {
  CodecTraits traits;
  std::size_t sample_bytes;                  ///< Of a message of 2^20 values. Ranks compare it.
  std::unique_ptr<Exchange<T, D>> exchange;  ///< None for `Dense`.

  CodecPlan(CodecTraits of_codec, std::size_t bytes) : traits(std::move(of_codec)), sample_bytes(bytes) {}

  GRADWIRE_COLD [[nodiscard]] bool compresses(const Tensor& tensor, const SyncOptions& options) const {
    return exchange && tensor.options.compress && !tensor.options.frozen && !tensor.weights.empty() &&
           tensor.weights.size() >= static_cast<std::size_t>(options.dense_below) &&
           (traits.rounds == 0 || exchange->factor_length(tensor, 0) > 0);
  }

  GRADWIRE_COLD [[nodiscard]] bool compresses_any(const TensorTable& table,
                                                  const SyncOptions& options) const {
    return any_of(table.parameters(),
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
