#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>

#include "gradwire/core/copy.hpp"
#include "gradwire/core/dtype.hpp"
#include "gradwire/core/function_ref.hpp"

namespace gradwire {

/// How the ranks' copies of some state relate, and so what becomes of it on another number of ranks.
enum class Spread : std::uint8_t {
  same,      ///< All hold the same values.
  sliced,    ///< Each holds a part of one array, in rank order.
  own,       ///< Each has its own. Rank r of a new world gets that of rank r modulo the old size.
  averaged,  ///< Each has its own. Every rank of a new world gets their mean, or rank 0's integers.
  summed     ///< Each has its own floats. Rank 0 of a new world gets their sum, and the others zeros.
};

namespace detail {

/// How checkpoints treat a piece of state.
enum class Storage : std::uint8_t {
  plain,
  zero_if_absent,  ///< A checkpoint that lacks it, as one of format 1 does, loads it as zeros.
  blank,           ///< It holds nothing now, on any rank, so a checkpoint leaves it out.
  label,           ///< A name, padded with zeros. A checkpoint that has another is refused.
  /// Bytes of any length, in `State::records`. Unless they are the `same` on all ranks, loading gives every
  /// rank those of all, end to end.
  records
};

/// Where the ranks of a host share some state, each host has one array of it. A `sliced` one is the same on
/// all hosts, and of an `averaged` one each host has its own, as a rank otherwise has.
struct HostPart {
  int host = 0, hosts = 0;  ///< Both are 0 for all other state.
  std::size_t whole = 0;    ///< The length of that array.
  bool is_copy = false;     ///< Another rank shows the same values, and only those are saved.
};

}  // namespace detail

/// A piece of what is remembered between steps, as this rank holds it.
struct State {
  std::string_view tensor;  ///< Empty for state that belongs to no tensor.
  std::string_view name;    ///< Such as "residual", "momentum" or "step".
  std::size_t offset = 0;   ///< Where `values` starts in the tensor; a sharded rank holds only a part.
  View values;              ///< To be read or written during the visit.
  bool on_device = true;    ///< False for what is in host memory whatever the device, such as a counter.
  Spread spread = Spread::same;
  bool optional = false;  ///< A checkpoint may lack it, and then leaves it as it is.

  // For gradwire's own use.
  detail::Storage storage = detail::Storage::plain;
  std::string* records = nullptr;
  detail::HostPart part{};
};

using StateVisitor = detail::FunctionRef<void(const State&)>;

/// `visit_state(visit)` calls `visit` on each piece of state, and takes over what that writes.
template <class S>
concept Stateful = requires(S& holder, StateVisitor visit) { holder.visit_state(visit); };

namespace detail {

/// State in host memory that belongs to no tensor.
inline State loose_state(std::string_view name, View values, Spread spread = Spread::same) {
  return {"", name, 0, values, false, spread};
}

/// `state`, for checkpoints that may lack it.
inline State stored_as(Storage storage, State state) {
  state.optional = true;
  state.storage = storage;
  return state;
}

/// State of varying length in host memory. A checkpoint that lacks it loads it as empty.
inline State records_state(std::string_view name, std::string& records, Spread spread = Spread::own) {
  State state = loose_state(name, array_bytes(records), spread);
  state.records = &records;
  return stored_as(Storage::records, state);
}

/// For a holder of state whose type is another library's, this is specialized with a static `visit`.
template <class Holder>
struct ForeignState;

/// A struct of fields that all have the type `E`, as state.
template <Element E, class Fields>
  requires std::is_trivially_copyable_v<Fields>
State state_of_fields(std::string_view name, Fields& fields, Spread spread) {
  return loose_state(name, View(object_bytes(fields), dtype_of<E>()), spread);
}

}  // namespace detail
}  // namespace gradwire
