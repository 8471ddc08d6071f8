#pragma once

#include <concepts>
#include <memory>
#include <string_view>

#include "gradwire/compress/any_codec.hpp"
#include "gradwire/step/across_hosts.hpp"
#include "gradwire/step/block_exchange.hpp"
#include "gradwire/step/matrix_exchange.hpp"
#include "gradwire/step/owner_exchange.hpp"
#include "gradwire/step/sparse_exchange.hpp"

namespace gradwire::detail {

template <class C>
concept ChainMayGoByOwner = MaySelectByOwner<decltype(C::selector)>;

/// A checked codec and the parts of a step that it needs. A program compiles no other exchange, and with
/// `Dense` alone nothing that the two functions here lead to.
template <Real T, Device D>
struct Compression : CodecPlan<T, D> {
  using CodecPlan<T, D>::traits;
  using CodecPlan<T, D>::exchange;

  /// `AcrossHosts::open_among`, and `commit_feedback`. Both are null for `Dense`.
  std::unique_ptr<OuterStage<T, D>> (*open_across_hosts)(std::string_view, const HostGroups&,
                                                         StepContext<T, D>&, CodecPlan<T, D>&,
                                                         const SyncOptions&) = nullptr;
  void (*commit)(StepContext<T, D>&, const Verdict&) = nullptr;

  template <Codec<D> C>
  GRADWIRE_COLD explicit Compression(const C& codec)
      : CodecPlan<T, D>(traits_of(as_codec(codec)), codec.max_bytes(1 << 20)) {
    if constexpr (!std::same_as<C, Dense>) {
      open_across_hosts = &AcrossHosts<T, D>::open_among;
      commit = &commit_feedback<T, D>;
    }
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
      exchange = std::make_unique<SparseExchange<decltype(as_codec(codec)), T, D>>(as_codec(codec));
    }
  }
};

}  // namespace gradwire::detail
