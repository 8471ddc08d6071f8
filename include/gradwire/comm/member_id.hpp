#pragma once

#include <span>

#include "gradwire/core/algorithms.hpp"

namespace gradwire::detail {

/// A process draws one above 0 each time that it joins a swarm. 0 is nobody.
using MemberId = int;

inline bool is_in(std::span<const MemberId> members, MemberId member) { return contains(members, member); }

}  // namespace gradwire::detail
