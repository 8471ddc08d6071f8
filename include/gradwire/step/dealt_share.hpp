#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

#include "gradwire/compress/optional_calls.hpp"

namespace gradwire::detail {

/// One owner's share of an array whose cache lines are dealt out in turn. Each share is then a fair sample of
/// the array, and the largest values of all shares are nearly the largest of the whole.
struct DealtShare {
  static constexpr std::size_t line = cache_line / sizeof(float);

  std::size_t count, owners, owner;

  [[nodiscard]] GRADWIRE_INLINE std::size_t size() const {
    const std::size_t rest = count % (owners * line), before = owner * line;
    return count / (owners * line) * line + (rest > before ? min(rest - before, line) : 0);
  }

  /// In the array, of the share's value number `i`. It rises with `i`.
  [[nodiscard]] GRADWIRE_INLINE std::size_t place_of(std::size_t i) const {
    return (i / line * owners + owner) * line + i % line;
  }
};

/// Copies `Run` values between an array and a share of it.
template <std::size_t Run>
struct CopyDealt {
  DealtShare share;
  std::size_t length;  ///< Of the share.
  float *array, *values;
  bool to_array;

  GRADWIRE_INLINE void operator()(std::size_t run) const {
    float *const in_array = array + share.place_of(run * Run), *const in_share = values + run * Run;
    float* const to = to_array ? in_array : in_share;
    const float* const from = to_array ? in_share : in_array;
    if (Run > 1 && (run + 1) * Run <= length) return void(std::memcpy(to, from, Run * sizeof(float)));
    for (std::size_t i = 0; i < Run && run * Run + i < length; ++i) to[i] = from[i];
  }
};

/// Between `array` and the `values` of a share of it.
template <Device D>
void copy_dealt(const D& device, DealtShare share, std::span<float> array, std::span<float> values,
                bool to_array) {
  constexpr std::size_t run = std::same_as<D, Host> ? DealtShare::line : 1;
  device.for_indices(ceil_div(values.size(), run),
                     CopyDealt<run>{share, values.size(), array.data(), values.data(), to_array});
}

/// An index that lies outside the share stays outside the array.
struct PlaceIndex {
  DealtShare share;
  std::uint32_t* indices;

  GRADWIRE_INLINE void operator()(std::size_t i) const {
    indices[i] = static_cast<std::uint32_t>(min(share.place_of(indices[i]), share.count));
  }
};

/// Reads the messages of a codec that selects, which are about a share, as messages about the whole array.
template <class C>
struct DealtMessages {
  const C& codec;
  DealtShare share;

  [[nodiscard]] std::size_t most_kept(std::size_t /*length*/) const { return codec.most_kept(share.size()); }

  template <Device D>
  std::size_t unpack(D& device, std::span<const std::byte> message, std::size_t /*length*/,
                     std::span<std::uint32_t> indices, std::span<float> kept) const {
    if (share.size() == 0) return 0;
    const std::size_t count = codec.unpack(device, message, share.size(), indices, kept);
    device.for_indices(count, PlaceIndex{share, indices.data()});
    return count;
  }

  template <Device D>
  void decode_add(D& device, std::span<const std::byte> message, float factor, std::span<float> sums) const {
    const auto kept = device.template scratch<float>(most_kept(sums.size()));
    const auto indices = device.template scratch<std::uint32_t>(kept.span().size());
    const std::size_t count = unpack(device, message, sums.size(), indices.span(), kept.span());
    device.scatter_add(indices.span().first(count), kept.span().first(count), factor, sums);
  }
};

}  // namespace gradwire::detail
