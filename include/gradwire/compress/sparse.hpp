#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

#include "gradwire/compress/chain.hpp"
#include "gradwire/core/checks.hpp"
#include "gradwire/core/integer.hpp"

namespace gradwire {

/// Keeps exactly k = max(1, round(ratio n)) values by magnitude, ties to the lower index (Aji and Heafield,
/// 2017). Feedback sends the rest later (Stich et al., 2018).
struct TopK {
  double ratio = 0.01;
  /// Each rank owns a share of the values, and gets every other rank's largest there. It adds them, selects
  /// as many again for all ranks, and keeps the rest as feedback (as in Ok-Topk: Li and Hoefler, 2022). So
  /// traffic does not grow with the number of ranks, and the mean has only `ratio` of the values.
  bool by_owner = false;

  static constexpr bool feedback = true;
  static constexpr bool exact = true;
  static constexpr bool largest = true;

  void validate() const { detail::require_ratio("TopK", ratio); }
  [[nodiscard]] std::string describe() const {
    return detail::text(by_owner ? "owner-topk:" : "topk:", ratio);
  }

  [[nodiscard]] std::size_t max_kept(std::size_t count) const {
    validate();
    const auto rounded = static_cast<std::size_t>(std::llround(ratio * static_cast<double>(count)));
    return std::min(count, std::max<std::size_t>(1, rounded));
  }

  template <Device D>
  std::size_t select(D& device, std::span<const float> values, std::span<std::uint32_t> indices,
                     std::span<float> kept) const {
    return detail::select_largest(device, max_kept(values.size()), values, indices, kept);
  }

  GRADWIRE_SELECTOR_AS_CODEC(TopK)
};

/// `TopK` within each run of `tile` values (as in SparseLoCo: Sarfi et al., 2025), so that no part of a model
/// waits behind another whose values are larger.
struct TileTopK {
  double ratio = 1.0 / 32;
  Count tile = 4096;

  static constexpr bool feedback = true;
  static constexpr bool exact = true;

  void validate() const {
    detail::require_ratio("TileTopK", ratio);
    detail::require_at_least("TileTopK's tile", tile, 1);
  }
  [[nodiscard]] std::string describe() const {
    return detail::text("tile-topk:", ratio,
                        tile == TileTopK().tile ? "" : detail::text(" in tiles of ", std::int64_t{tile}));
  }

  [[nodiscard]] std::size_t max_kept(std::size_t count) const {
    validate();
    const auto length = static_cast<std::size_t>(tile);
    return count / length * TopK{ratio}.max_kept(length) + TopK{ratio}.max_kept(count % length);
  }

  template <Device D>
  std::size_t select(D& device, std::span<const float> values, std::span<std::uint32_t> indices,
                     std::span<float> kept) const {
    const std::size_t all = max_kept(values.size()), length = static_cast<std::size_t>(tile);
    device.select_largest_by_tile(values, length, TopK{ratio}.max_kept(length), indices.first(all),
                                  kept.first(all));
    return all;
  }

  GRADWIRE_SELECTOR_AS_CODEC(TileTopK)
};

/// Keeps the values whose magnitude is at least `tau` (after Strom, 2015). Zeros never travel.
struct Threshold {
  float tau = 0.01f;

  static constexpr bool feedback = true;

  void validate() const { detail::require_not_negative("the Threshold tau", tau); }
  [[nodiscard]] std::string describe() const { return detail::text("threshold:", tau); }

  static constexpr std::size_t max_kept(std::size_t count) { return count; }
  [[nodiscard]] float least_kept() const { return tau; }

  template <Device D>
  std::size_t select(D& device, std::span<const float> values, std::span<std::uint32_t> indices,
                     std::span<float> kept) const {
    validate();
    return device.select_at_least(values, tau, indices, kept);
  }

  GRADWIRE_SELECTOR_AS_CODEC(Threshold)
};

}  // namespace gradwire
