#pragma once

// Delivers each `OwedGradient`. That happens once after a resume, so it goes through the host's memory.

#include <cstddef>
#include <vector>

#include "gradwire/core/convert.hpp"
#include "gradwire/step/any_parameters.hpp"
#include "gradwire/step/options.hpp"

namespace gradwire::detail {

/// Adds what is owed to one tensor's gradient, unless this step has done so. The other ranks deliver all of
/// it for one without samples.
GRADWIRE_COLD inline void add_owed(const AnyParameters& parameters, std::size_t slot,
                                   const StepOptions& options) {
  const auto found = parameters.status().owed.find(slot);
  if (found == parameters.status().owed.end() || found->second.added || options.skip) return;
  const View gradient = parameters.tensors()[slot].gradient;
  found->second.added = options.samples == 0 || !gradient.empty();
  if (options.samples == 0 || gradient.empty()) return;
  const Buffer<std::byte> room = allocate_on_host<std::byte>(gradient.bytes().size());
  std::vector<double> sums(gradient.size());
  to_doubles(parameters.fetch(gradient, room.span()), sums);
  for (std::size_t i = 0; i < sums.size(); ++i) sums[i] += found->second.values[i] * options.loss_scale;
  parameters.store(gradient, room.span(), [&](View to) { from_doubles(sums, to); });
}

/// Adds all that is owed, once the gradients are complete.
inline void add_owed(const AnyParameters& parameters, const StepOptions& options) {
  for (const auto& entry : parameters.status().owed) add_owed(parameters, entry.first, options);
}

}  // namespace gradwire::detail
