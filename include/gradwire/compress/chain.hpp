#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <span>
#include <utility>

#include "gradwire/compress/codec.hpp"
#include "gradwire/compress/dense.hpp"

namespace gradwire {

/// Picks the values that travel. `select` writes at most `max_kept(n)` of them with their indices, each
/// index once, and returns their number. With a static `exact` that is true, it always writes that many, and
/// decoding need not wait for a GPU to tell the count.
template <class S, class D = Host>
concept Selector =
    std::copy_constructible<S> && requires(const S selector, D& device, std::span<const float> values,
                                           std::span<std::uint32_t> indices, std::span<float> kept) {
      { selector.max_kept(values.size()) } -> std::convertible_to<std::size_t>;
      { selector.select(device, values, indices, kept) } -> std::convertible_to<std::size_t>;
    };

namespace detail {

template <class C>
concept SizesMessages = requires(const C codec, std::size_t count) { codec.max_bytes(count); };

template <class S>
concept SizesSelections = requires(const S selector, std::size_t count) { selector.max_kept(count); };

template <class S>
concept ExactSelector = requires { requires S::exact; };

}  // namespace detail

/// `selector | codec`. A message is a 32-bit count, that many 32-bit indices, then the kept values as the
/// codec encodes them.
template <detail::SizesSelections S, detail::SizesMessages C>
struct Chain {
  S selector;
  C codec;

  GRADWIRE_COLD [[nodiscard]] detail::CodecTraits traits() const {
    const detail::CodecTraits first = detail::traits_of(selector);
    const detail::CodecTraits second = detail::traits_of(codec);
    return {.description = second.identity ? first.description : first.description + "+" + second.description,
            .feedback = true};
  }

  [[nodiscard]] std::size_t max_bytes(std::size_t count) const {
    if (count > std::numeric_limits<std::uint32_t>::max()) {
      throw InvalidArgument(detail::text("a sparse codec takes fewer than 2^32 values at once, not ", count,
                                         ". Add so large a tensor in parts."));
    }
    const std::size_t most = selector.max_kept(count);
    return head_bytes(most) + codec.max_bytes(most);
  }

  template <Device D>
    requires Selector<S, D> && Codec<C, D>
  std::size_t encode(D& device, std::span<const float> values, std::span<std::byte> message,
                     std::uint64_t seed) const {
    detail::require_message_room(message, max_bytes(values.size()));
    const std::size_t most = selector.max_kept(values.size());
    const auto kept = device.template scratch<float>(most);
    const auto head = detail::elements_in<std::uint32_t>(message.first(head_bytes(most)));
    const std::size_t count = selector.select(device, values, head.subspan(1), kept.span());
    device.write(static_cast<std::uint32_t>(count), head.data());
    if (count == 0) return head_bytes(0);
    const std::span<const float> chosen = kept.span().first(count);
    return head_bytes(count) + codec.encode(device, chosen, message.subspan(head_bytes(count)), seed);
  }

  template <Device D>
    requires Codec<C, D>
  void decode_add(D& device, std::span<const std::byte> message, float factor, std::span<float> sums) const {
    const auto words = detail::elements_in<const std::uint32_t>(message);
    if (words.empty()) detail::refuse_message(message, sums.size());
    const std::size_t most = selector.max_kept(sums.size());
    const std::size_t count = detail::ExactSelector<S> ? most : device.read(words.data());
    // Taken for an empty message too, so that the first full one does not allocate.
    const auto room = device.template scratch<float>(most);
    if (count == 0 && message.size() == head_bytes(0)) return;
    if (count == 0 || count >= words.size() || count > most) detail::refuse_message(message, sums.size());
    const std::span<float> kept = room.span().first(count);
    device.zero(std::as_writable_bytes(kept));
    codec.decode_add(device, message.subspan(head_bytes(count)), 1.0f, kept);
    device.scatter_add(words.subspan(1, count), kept, factor, sums);
  }

 private:
  static constexpr std::size_t head_bytes(std::size_t count) { return (1 + count) * sizeof(std::uint32_t); }
};

/// Encodes the values that `selector` keeps with `codec`.
template <detail::SizesSelections S, detail::SizesMessages C>
Chain<S, C> operator|(S selector, C codec) {
  return {std::move(selector), std::move(codec)};
}

/// `a | b | c` is `a | (b | c)`.
template <class S, class C, detail::SizesMessages Next>
  requires requires(C codec, Next next) { codec | next; }
auto operator|(Chain<S, C> chain, Next next) {
  return std::move(chain.selector) | (std::move(chain.codec) | std::move(next));
}

}  // namespace gradwire
