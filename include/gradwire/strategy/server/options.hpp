#pragma once

#include <cstdint>
#include <optional>

#include "gradwire/comm/options.hpp"
#include "gradwire/compress/any_codec.hpp"
#include "gradwire/core/integer.hpp"

namespace gradwire {

/// What is done about a gradient that was computed from older weights than the server has now.
enum class Staleness : std::uint8_t {
  none,
  divide_rate,       ///< The rate is divided by max(delay, 1) (Zhang et al., 2016).
  dc_asgd,           ///< g + lambda g^2 (w - w_pulled) (Zheng et al., 2017).
  dc_asgd_adaptive,  ///< The same, with lambda divided by the root of a running mean of g^2.
  dana,              ///< Each worker keeps its own Nesterov momentum (Hakimi et al., 2019).
  gap_aware,         ///< g is divided by 1 + |w - w_pulled| in usual steps (Barkai et al., 2020).
  /// For the settings of a synchronous run. With momentum it divides the rate by the number of workers, and
  /// gives `Sgd` DANA. Without, a delay does less harm, and only more than four workers lower the rate, to 4
  /// / workers of it.
  automatic
};

struct ServerOptions {
  /// So many last ranks of the world each hold an equal share of the weights. The others are the workers.
  Count servers = 1;
  /// Whether each gradient is applied as it comes, and not the mean of a round.
  bool asynchronous = false;
  /// A round does not wait for so many slowest workers, and drops their gradients when they come.
  Count backup_workers = 0;
  /// An asynchronous server drops a gradient that has missed more updates than this.
  std::optional<Count> max_delay{};
  Staleness staleness = Staleness::automatic;
  /// Of DC-ASGD. Unset, it is 0.04, or 2 for the adaptive form.
  std::optional<double> lambda{};
  /// Compresses how the weights have changed since a worker last got them. What it drops comes later.
  std::optional<AnyCodec> pull_codec{};
  /// A worker for which others have waited so long is dismissed. Unset, it is half of the world's timeout.
  std::optional<Seconds> silence{};
};

}  // namespace gradwire
