// State as bytes, on its way from a member to a newcomer.

#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>

#include "gradwire/core/packet.hpp"
#include "gradwire/core/state.hpp"
#include "gradwire/step/replica_check.hpp"

namespace gradwire::detail {

/// How a piece of state travels.
enum class Packing : std::uint8_t { not_at_all, whole, hashed };

inline std::string key_of(const State& state) {
  return text(state.name, state.tensor.empty() ? "" : "/", state.tensor);
}

using VisitState = FunctionRef<void(StateVisitor)>;

/// `parameters` gives access to the device's memory.
GRADWIRE_COLD inline Packet pack_state(const AnyParameters& parameters, VisitState visit_state,
                                       FunctionRef<Packing(const State&)> packing_of) {
  Packet packet;
  visit_state([&](const State& state) {
    const Packing packing = state.storage == Storage::blank ? Packing::not_at_all : packing_of(state);
    if (packing == Packing::not_at_all) return;
    packet.put_all(key_of(state));
    packet.put(packing);
    if (packing == Packing::hashed) return packet.put(checksum_of(parameters, state.values));
    parameters.download(state.values, packet.put_room(state.values.bytes().size()));
  });
  return packet;
}

/// Writes the pieces that have come whole, and returns the keys of those whose hashes differ. A piece that
/// does not fit is a `Mismatch`.
GRADWIRE_COLD inline std::set<std::string> unpack_state(const AnyParameters& parameters,
                                                        VisitState visit_state, Packet& packet) {
  struct Piece {
    bool is_hash;
    std::uint64_t hash = 0;
    std::span<const std::byte> bytes{};
  };
  std::map<std::string, Piece> pieces;
  while (!packet.exhausted()) {
    const std::string key = packet.take_all();
    const bool is_hash = packet.take<Packing>() == Packing::hashed;
    pieces[key] = is_hash ? Piece{true, packet.take<std::uint64_t>()} : Piece{false, 0, packet.take_bytes()};
  }
  const auto refuse = [](const std::string& key) {
    throw Mismatch(text("a newcomer has no place for the run's state ", in_quotes(key),
                        ". Give it the same optimizer, callbacks and state as the members."));
  };
  std::set<std::string> differing;
  const auto take = [&](const State& state) {
    const auto entry = pieces.extract(key_of(state));
    if (!entry) return;
    const auto& [is_hash, hash, bytes] = entry.mapped();
    if (is_hash) {
      if (hash != checksum_of(parameters, state.values)) differing.insert(entry.key());
    } else if (state.records != nullptr) {
      state.records->assign(reinterpret_cast<const char*>(bytes.data()), bytes.size());
    } else if (state.storage == Storage::label ? std::ranges::equal(bytes, state.values.bytes())
                                               : bytes.size() == state.values.bytes().size()) {
      parameters.upload(bytes, state.values);
    } else {
      refuse(entry.key());
    }
  };
  // With the run's settings an optimizer may have more states, as when the run has turned momentum on.
  for (int pass = 0; pass < 2 && !pieces.empty(); ++pass) visit_state(take);
  if (!pieces.empty()) refuse(pieces.begin()->first);
  return differing;
}

}  // namespace gradwire::detail
