#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

#include "gradwire/core/device.hpp"
#include "gradwire/core/error.hpp"
#include "gradwire/device/host_blocks.hpp"
#include "gradwire/device/host_map.hpp"
#include "gradwire/device/host_select.hpp"
#include "gradwire/device/scratch.hpp"

namespace gradwire {

/// The CPU as a device. Its loops run on the calling thread, in SIMD, and need no -march flag.
class Host {
 public:
  Host() = default;

  explicit Host(Isa isa) : isa_(isa) {
    if (isa != Isa::portable && isa != best_isa()) {
      throw InvalidArgument(detail::text("this processor does not run ", to_string(isa), ". Its best is ",
                                         to_string(best_isa()), "."));
    }
  }

  [[nodiscard]] Isa isa() const { return isa_; }

  /// Memory that is not initialized.
  template <Element T>
  [[nodiscard]] Buffer<T> allocate(std::size_t count) const {
    return detail::allocate_on_host<T>(count);
  }

  /// Temporary memory, until the end of the result's scope. It is reused, so steady use allocates nothing.
  template <Element T>
  [[nodiscard]] detail::Lease<T> scratch(std::size_t count) {
    return pool_.lease<T>(*this, count);
  }

  /// `to` has room for `from`, and the two may overlap.
  static void copy(std::span<const std::byte> from, std::span<std::byte> to) {
    if (!from.empty() && from.data() != to.data()) std::memmove(to.data(), from.data(), from.size());
  }

  static void fill(std::span<std::byte> bytes, std::byte value) {
    if (!bytes.empty()) std::memset(bytes.data(), static_cast<int>(value), bytes.size());
  }
  static void zero(std::span<std::byte> bytes) { fill(bytes, std::byte{0}); }

  /// Moves one word between the device's memory and the caller.
  static std::uint32_t read(const std::uint32_t* from) { return *from; }
  static void write(std::uint32_t word, std::uint32_t* to) { *to = word; }

  /// Calls `formula(V&...)` on all elements, converted to `T`, of some arrays of one length. What it leaves
  /// in its arguments is stored in the arrays that are not const.
  template <Real T = float, class F, detail::Floating... E>
  void for_each(const F& formula, std::span<E>... arrays) const {
    detail::map<T>(isa_, formula, common_length(arrays.size()...), arrays...);
  }

  /// Like `for_each`, and returns the sum of what the formula returns.
  template <Real T = float, class F, detail::Floating... E>
  [[nodiscard]] double sum(const F& formula, std::span<E>... arrays) const {
    return detail::map<T>(isa_, formula, common_length(arrays.size()...), arrays...);
  }

  /// Writes the k largest magnitudes, ties to the lower index, in rising order of index. k is the length of
  /// `indices` and of `kept`, and at most that of `values`.
  void select_largest(std::span<const float> values, std::span<std::uint32_t> indices,
                      std::span<float> kept) {
    const std::size_t k = common_length(indices.size(), kept.size());
    if (k == 0) return;
    require_room(values.size(), k);
    const detail::TopSelector selector(values.size(), k);
    const auto spare_indices = scratch<std::uint32_t>(selector.room());
    const auto spare_values = scratch<float>(selector.room());
    detail::Selection candidates{spare_indices.span(), spare_values.span()};
    selector.select(isa_, values, candidates);
    std::ranges::copy(candidates.indices.first(k), indices.begin());
    std::ranges::copy(candidates.values.first(k), kept.begin());
  }

  /// Writes the values other than zero whose magnitude is at least `least`, in rising order of index, and
  /// returns their number. `indices` and `kept` have room for all of `values`.
  [[nodiscard]] std::size_t select_at_least(std::span<const float> values, float least,
                                            std::span<std::uint32_t> indices, std::span<float> kept) const {
    require_room(std::min(indices.size(), kept.size()), values.size());
    detail::Selection selection{indices, kept};
    detail::collect(isa_, values, {0, values.size()}, std::max(detail::key_of(least), 1U), selection);
    return selection.count;
  }

  /// `sums[indices[i]] += factor * values[i]`, for indices that are all different.
  static void scatter_add(std::span<const std::uint32_t> indices, std::span<const float> values, float factor,
                          std::span<float> sums) {
    const std::size_t count = common_length(indices.size(), values.size());
    for (std::size_t i = 0; i < count; ++i) {
      if (indices[i] >= sums.size()) {
        throw Error(
            detail::text("a sparse message has index ", indices[i], " for ", sums.size(), " values."));
      }
      sums[indices[i]] += factor * values[i];
    }
  }

  /// Writes `values` in the layout of `detail::BlockLayout<F>`.
  template <detail::BlockFormat F>
  void encode_blocks(std::span<const float> values, std::span<std::byte> message, std::uint64_t seed) const {
    detail::encode_blocks<F>(isa_, values, detail::elements_in<std::uint32_t>(message), seed);
  }

  template <detail::BlockFormat F>
  void add_blocks(std::span<const std::byte> message, float factor, std::span<float> sums) const {
    detail::add_blocks<F>(isa_, detail::elements_in<const std::uint32_t>(message), factor, sums);
  }

 private:
  template <std::same_as<std::size_t>... Sizes>
  static std::size_t common_length(std::size_t first, Sizes... others) {
    if (((others != first) || ...)) {
      throw InvalidArgument(
          detail::text("a loop got spans of different length: ", std::min({first, others...}), " and ",
                       std::max({first, others...}), "."));
    }
    return first;
  }

  static void require_room(std::size_t have, std::size_t need) {
    if (have < need) {
      throw InvalidArgument(
          detail::text("a selection got a span of ", have, " elements, and needs ", need, "."));
    }
  }

  Isa isa_ = best_isa();
  detail::ScratchPool pool_;
};

}  // namespace gradwire
