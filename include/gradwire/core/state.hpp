#pragma once

#include <cstddef>
#include <string_view>

#include "gradwire/core/dtype.hpp"
#include "gradwire/core/function_ref.hpp"

namespace gradwire {

/// A piece of what a sync or strategy remembers between steps, as this rank holds it.
struct State {
  std::string_view tensor;  ///< Empty for state that belongs to no tensor.
  std::string_view name;    ///< Such as "residual", "momentum" or "step".
  std::size_t offset = 0;   ///< Where `values` starts in the tensor; a sharded rank holds only a part.
  View values;              ///< Valid until the next step.
  bool on_device = true;    ///< False for a counter, which is in host memory whatever the device.
};

using StateVisitor = detail::FunctionRef<void(const State&)>;

}  // namespace gradwire
