#pragma once

#include <algorithm>
#include <optional>
#include <utility>

#include "gradwire/compress/two_bit.hpp"
#include "gradwire/strategy/local_sgd.hpp"

namespace gradwire {

/// The defaults are what measured best on language models; see docs/choosing.md.
struct DiLoCoOptions {
  Count period = 30;
  /// Unset, it is a tenth of the period, or as much of that as the fragments leave.
  std::optional<Count> delay{};
  Count fragments = 1;
  Sgd outer{.lr = 1, .momentum = 0.5f, .nesterov = true};

  /// What they mean to a `LocalSgd`.
  [[nodiscard]] LocalOptions local() const {
    return {.period = period,
            .delay = delay.value_or(period / std::max<std::int64_t>(10, fragments)),
            .fragments = fragments};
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
                                          options.local(), sync) {}
};

}  // namespace gradwire
