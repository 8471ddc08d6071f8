#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>
#include <utility>

#include "gradwire/compress/two_bit.hpp"
#include "gradwire/strategy/local_sgd.hpp"

namespace gradwire {

/// The defaults are what measured best on language models; see docs/choosing.md.
struct DiLoCoOptions {
  Count period = 30;
  /// Unset, it is 3, or as much of that as period and fragments leave. Each step of it costs a little loss.
  std::optional<Count> delay{};
  /// Unset, there is one for every 4M weights, which are a megabyte, as far as the period has 5 steps for
  /// each.
  std::optional<Count> fragments{};
  Sgd outer{.lr = 1, .momentum = 0.5f, .nesterov = true};
  // See `LocalOptions` for these two.
  bool host_as_worker = false;
  Seconds period_time{0};

  /// What they mean to a `LocalSgd` of these tensors.
  GRADWIRE_COLD [[nodiscard]] LocalOptions local(std::span<const Tensor> tensors) const {
    const auto weights = static_cast<std::int64_t>(detail::FlatLayout::of(tensors, 0).count);
    const std::int64_t most = period / std::max<std::int64_t>(5, delay.value_or(0));
    const Count count = fragments.value_or(std::max<std::int64_t>(1, std::min(weights >> 22, most)));
    return {.period = period,
            .delay = delay.value_or(std::min<std::int64_t>(3, period / std::max<std::int64_t>(1, count))),
            .fragments = count,
            .host_as_worker = host_as_worker,
            .period_time = period_time};
  }
};

/// `LocalSgd` for slow links (Douillard et al., 2023 and 2025): an outer step with Nesterov's momentum, on
/// deltas of two bits with feedback, which travel while ranks step on.
template <Backend B, Optimizer O, Real T = float, Device D = Host>
class DiLoCo : public LocalSgd<B, TwoBit, O, T, D, Sgd> {
 public:
  DiLoCo(B& world, Parameters<T, D>& parameters, O optimizer, const DiLoCoOptions& options = {},
         const SyncOptions& sync = {})
      : LocalSgd<B, TwoBit, O, T, D, Sgd>(world, parameters, TwoBit{}, std::move(optimizer), options.outer,
                                          options.local(parameters.tensors()), sync) {}
};

}  // namespace gradwire
