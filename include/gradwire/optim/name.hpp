// The name by which checkpoints know an optimizer.

#pragma once

#include <algorithm>
#include <array>
#include <string_view>
#include <type_traits>

#include "gradwire/core/state.hpp"

namespace gradwire::detail {

/// The type in a signature such as "f() [with O = ns::Lion<2>; ...]", without scopes and template arguments.
/// Compilers spell those differently, and the rest alike.
inline std::string_view type_named_in(std::string_view signature) {
  std::string_view type = signature.substr(0, std::min(signature.find(';'), signature.rfind(']')));
  for (int depth = 0; !type.empty() && (depth > 0 || type.back() == '>'); type.remove_suffix(1))
    depth += (type.back() == '>' ? 1 : 0) - (type.back() == '<' ? 1 : 0);
  return type.substr(type.find_last_of(": ") + 1);
}

template <class O>
concept HasName =
    requires { typename std::integral_constant<std::size_t, std::string_view(O::name).size()>; };

template <class O>
std::string_view optimizer_name() {
  if constexpr (HasName<O>) {
    return O::name;
  } else {
    return type_named_in(__PRETTY_FUNCTION__);
  }
}

inline void visit_optimizer_name(std::string_view name, StateVisitor visit) {
  std::array<std::uint8_t, 64> label{};
  std::copy_n(name.begin(), std::min(name.size(), label.size()), label.begin());
  visit(stored_as(Storage::label, loose_state("optimizer_name", label)));
}

}  // namespace gradwire::detail
