#pragma once

// The host's selection from values that are written tile by tile, in the same pass and on all its threads.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>

#include "gradwire/core/copy.hpp"
#include "gradwire/device/host.hpp"

namespace gradwire::detail {

static_assert(Host::tile_length <= TopSelector::chunk_length);

/// Each thread writes its share of the values, and collects those that reach the key `least`. Thread number t
/// gets the part `room_of(t)` of `all`, where a `selector` makes room if there is one. Afterwards `all` has
/// what they collected, in order.
inline void collect_lazily(Host& host, const LazyValues<Host>& lazy, Selection& all,
                           FunctionRef<Range(int)> room_of, const TopSelector* selector,
                           std::uint32_t least) {
  const Partition shares = host.thread_shares(lazy.values.size());
  const auto counts = host.scratch<std::uint64_t>(static_cast<std::size_t>(shares.parts));
  host.on_threads(shares.parts, [&](Host& worker, int number) {
    Selection own{room_of(number).of(all.indices), room_of(number).of(all.values)};
    std::uint32_t own_least = least;
    for_tiles_in(worker, shares[number], [&](Host& /*worker*/, Range tile) {
      if (selector != nullptr) selector->make_room(tile.size(), own_least, own);
      if (write_and_collect(host.isa(), lazy.values, tile, lazy.formula(tile), own_least, own)) return;
      lazy.write(worker, tile);
      collect(host.isa(), lazy.values, tile, own_least, own);
    });
    counts.span()[static_cast<std::size_t>(number)] = own.count;
  });
  for (int number = 0; number < shares.parts; ++number) {
    const Range found = room_of(number).window({0, counts.span()[static_cast<std::size_t>(number)]});
    Host::copy(std::as_bytes(found.of(all.indices)), std::as_writable_bytes(all.indices.subspan(all.count)));
    Host::copy(std::as_bytes(found.of(all.values)), std::as_writable_bytes(all.values.subspan(all.count)));
    all.count += found.size();
  }
}

/// As `Host::select_at_least`.
inline std::size_t select_at_least(Host& host, const LazyValues<Host>& lazy, float least, Selection into) {
  require_room(into.values.size(), lazy.values.size());
  const Partition shares = host.thread_shares(lazy.values.size());
  collect_lazily(
      host, lazy, into, [&](int number) { return shares[number]; }, nullptr, least_key(least));
  return into.count;
}

/// As `Host::select_largest`, with k the length of `into`. No sample can be drawn from values that do not
/// exist yet, so it collects those that come near the last step's cutoff. If they are too few, it passes
/// again.
inline std::size_t select_largest(Host& host, const LazyValues<Host>& lazy, Selection into) {
  const std::size_t k = into.values.size();
  if (k == 0) {
    lazy.write_all(host);
    return 0;
  }
  require_room(lazy.values.size(), k);
  const TopSelector selector(lazy.values.size(), k);
  const Partition shares = host.thread_shares(lazy.values.size());
  const std::size_t each = std::min(selector.room(), shares.longest());
  const std::size_t room = std::max(selector.room(), each * static_cast<std::size_t>(shares.parts));
  const auto indices = host.scratch<std::uint32_t>(room);
  const auto values = host.scratch<float>(room);
  Selection candidates{indices.span(), values.span()};
  SelectionHint& hint = *lazy.hint;
  collect_lazily(
      host, lazy, candidates,
      [&](int number) {
        return Range{0, room}.chunk(static_cast<std::size_t>(number), each);
      },
      &selector, hint.cutoff - std::min(hint.cutoff, hint.margin));
  // The margin settles where it lets between 1.2 and 1.6 times k through.
  if (5 * candidates.count < 6 * k) hint.margin = std::min(2 * hint.margin, 1U << 24U);
  if (5 * candidates.count > 8 * k) hint.margin -= hint.margin / 4;
  hint.cutoff = candidates.count >= k ? keep_largest(candidates, k)
                                      : selector.select(host.isa(), lazy.values, candidates);
  copy_into(candidates.indices.first(k), into.indices);
  copy_into(candidates.values.first(k), into.values);
  return k;
}

}  // namespace gradwire::detail
