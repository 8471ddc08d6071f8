#pragma once

#include <cstdint>
#include <optional>

#include "gradwire/comm/options.hpp"
#include "gradwire/compress/any_codec.hpp"
#include "gradwire/core/integer.hpp"

namespace gradwire {

/// How a server treats a gradient that was computed from older weights than it has now.
enum class Staleness : std::uint8_t {
  none,
  divide_rate,       ///< The rate is divided by max(delay, 1) (Zhang et al., 2016).
  dc_asgd,           ///< g + lambda g^2 (w - w_pulled) (Zheng et al., 2017).
  dc_asgd_adaptive,  ///< DC-ASGD with lambda divided by the root of a running mean of g^2.
  dana,              ///< Each worker keeps its own Nesterov momentum (Hakimi et al., 2019).
  gap_aware,         ///< g is divided by 1 + |w - w_pulled| over the usual step (Barkai et al., 2020).
  /// Makes the settings of a synchronous run work. With momentum it divides the rate by the number of
  /// workers, and gives `Sgd` DANA. Without momentum it multiplies the rate by min(1, 4 / workers).
  automatic
};

struct ServerOptions {
  /// The number of servers, which are the world's last ranks. Each holds an equal share of the weights.
  Count servers = 1;
  /// Whether each gradient is applied as it comes. Otherwise a round applies the mean of the workers'.
  bool asynchronous = false;
  /// A round does not wait for this many slowest workers, and drops their gradients when they come.
  Count backup_workers = 0;
  /// An asynchronous server drops a gradient that has missed more updates than this.
  std::optional<Count> max_delay{};
  Staleness staleness = Staleness::automatic;
  /// The strength of DC-ASGD's correction. The default is 0.04, or 2 for the adaptive form.
  std::optional<double> lambda{};
  /// Compresses the change of the weights since a worker last got them. What it drops is sent later.
  std::optional<AnyCodec> pull_codec{};
  /// A worker that keeps others waiting this long is dismissed. The default is half of the world's timeout.
  std::optional<Seconds> silence{};
};

}  // namespace gradwire
