#pragma once

// The calls that only some codecs have, and what stands in for each where a codec lacks it.

#include <cstddef>
#include <cstdint>
#include <span>
#include <type_traits>
#include <utility>

#include "gradwire/compress/dense.hpp"
#include "gradwire/device/tiles.hpp"

namespace gradwire::detail {

// nvcc 13.0 crashes if these stand as requires-expressions in the members that test them.

template <class C>
concept LoneSelector = requires(const C codec) { codec.as_chain(); };

/// A `Chain`, or a codec chosen at run time that may be one.
template <class C>
concept MaySelect = requires(const C codec, std::size_t count) { codec.most_kept(count); };

template <class C>
concept ChangesByStep = requires(const C codec, std::int64_t step) { codec.at_step(step); };

template <class C, class D>
concept Overwrites =
    requires(const C codec, D& device, std::span<const std::byte> message, std::span<float> values) {
      codec.decode(device, message, values);
      requires !requires { typename C::Blocks; } ||
                   &C::template decode_add<D> == &C::Blocks::template decode_add<D>;
    };

template <class C>
decltype(auto) codec_at(const C& codec, [[maybe_unused]] std::int64_t step) {
  if constexpr (ChangesByStep<C>) {
    using Changed = std::remove_cvref_t<decltype(codec.at_step(step))>;
    if constexpr (std::is_base_of_v<Changed, C> && !std::same_as<Changed, C>) {
      C derived = codec;  // It has inherited `at_step`, and keeps all else that is its own.
      static_cast<Changed&>(derived) = codec.at_step(step);
      return derived;
    } else {
      return codec.at_step(step);
    }
  } else {
    return codec;
  }
}

/// A selector alone stands for its chain with `Dense`.
template <class C>
auto as_codec(C codec) {
  if constexpr (LoneSelector<C>) {
    return std::move(codec) |
           Dense{};  // Its `as_chain` would slice one that derives from a built-in selector.
  } else {
    return codec;
  }
}

/// `as_codec`, but with no copy of a codec that is not a selector.
template <class C>
decltype(auto) unsliced(const C& codec) {
  if constexpr (LoneSelector<C>) {
    return as_codec(codec);
  } else {
    return codec;
  }
}

template <class C, Device D>
void decode(D& device, const C& codec, std::span<const std::byte> message, std::span<float> values) {
  if constexpr (Overwrites<C, D>) {
    codec.decode(device, message, values);
  } else {
    device.zero(std::as_writable_bytes(values));
    codec.decode_add(device, message, 1, values);
  }
}

template <class C>
std::size_t most_kept([[maybe_unused]] const C& codec, std::size_t length) {
  if constexpr (MaySelect<C>) length = codec.most_kept(length);
  return length;
}

template <class C, Device D>
std::size_t kept_in([[maybe_unused]] D& device, [[maybe_unused]] const C& codec,
                    [[maybe_unused]] std::span<const std::byte> message, std::size_t length) {
  if constexpr (MaySelect<C>) length = codec.kept_in(device, message, length);
  return length;
}

template <class C, Device D>
std::size_t encode_lazy(D& device, const C& codec, const LazyValues<D>& lazy, std::span<std::byte> room,
                        std::uint64_t seed) {
  if constexpr (MaySelect<C>) {
    return codec.encode_lazy(device, lazy, room, seed);
  } else {
    lazy.write_all(device);
    return codec.encode(device, std::span<const float>(lazy.values), room, seed);
  }
}

/// A codec that does not select lists nothing.
template <class C, Device D>
std::size_t unpack([[maybe_unused]] D& device, [[maybe_unused]] const C& codec,
                   [[maybe_unused]] std::span<const std::byte> message, [[maybe_unused]] std::size_t length,
                   [[maybe_unused]] std::span<std::uint32_t> indices,
                   [[maybe_unused]] std::span<float> kept) {
  std::size_t count = 0;
  if constexpr (MaySelect<C>) count = codec.unpack(device, message, length, indices, kept);
  return count;
}

/// A codec that derives from a `BlockCodec` and has an `encode` of its own must not be bypassed.
template <class C, class D>
concept EncodesWeighed =
    requires(const C codec, D& device, std::span<const float> values, std::span<std::byte> room) {
      codec.encode_weighed(device, values, 1.0f, room, 0);
      requires !requires { typename C::Blocks; } || &C::template encode<D> == &C::Blocks::template encode<D>;
    };

/// Returns false if the codec has no such pass, or if a value is not finite.
template <class C, Device D>
bool encode_weighed([[maybe_unused]] D& device, [[maybe_unused]] const C& codec,
                    [[maybe_unused]] std::span<const float> values, [[maybe_unused]] float factor,
                    [[maybe_unused]] std::span<std::byte> room, [[maybe_unused]] std::uint64_t seed) {
  bool done = false;
  if constexpr (EncodesWeighed<C, D>) done = codec.encode_weighed(device, values, factor, room, seed);
  return done;
}

}  // namespace gradwire::detail
