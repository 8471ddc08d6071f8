#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "gradwire/core/function_ref.hpp"
#include "gradwire/core/range.hpp"

namespace gradwire::detail {

/// Calls `work(worker, tile)` for each run of `D::tile_length` indices in `range`, one after the other.
template <class D, class Work>
void for_tiles_in(D& worker, Range range, const Work& work) {
  for (std::size_t i = 0; i * D::tile_length < range.size(); ++i)
    work(worker, range.chunk(i, D::tile_length));
}

/// The same for the indices below `count`, on the device's threads.
template <class D, class Work>
void for_tiles(D& device, std::size_t count, const Work& work) {
  device.in_parallel(count, [&](D& worker, Range share) {
    worker.side_by_side(ceil_div(share.size(), D::tile_length),
                        [&](std::size_t i) { work(worker, share.chunk(i, D::tile_length)); });
  });
}

/// Where the last selection of the largest values in an array ended. It decides only the speed of the next.
struct SelectionHint {
  std::uint32_t cutoff = 0;          ///< The bits of the least magnitude that was kept.
  std::uint32_t margin = 1U << 20U;  ///< The next one looks so far below that, in the same unit.
};

/// Values that are just `factor * gradient + residual`, so that a kernel can compute them as it reads.
struct WeighedValues {
  std::span<const float> gradient;  ///< Empty if the values are not that simple.
  float factor = 1;
  std::span<const float> residual{};
  bool beyond_cache = false;  ///< All values of the step will not fit into the cache.
};

/// An array whose values are still to be computed. A reader has each tile written just before it reads it, so
/// that the two are one pass over memory.
template <class D>
struct LazyValues {
  std::span<float> values;
  FunctionRef<void(D& worker, Range tile)> write;  ///< To be called once for each tile of `for_tiles`.
  FunctionRef<WeighedValues(Range tile)>
      formula;  ///< A reader may write a tile by this instead, if all comes out finite.
  SelectionHint* hint;

  void write_all(D& device) const { for_tiles(device, values.size(), write); }
};

}  // namespace gradwire::detail
