#pragma once

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <limits>
#include <span>
#include <utility>

#include "gradwire/compress/codec.hpp"
#include "gradwire/compress/dense.hpp"
#include "gradwire/compress/index_code.hpp"
#include "gradwire/core/function_ref.hpp"

namespace gradwire {

/// Picks the values that travel. `select` writes at most `max_kept(n)` of them with their indices, in
/// rising order of index, and returns their number. With a static `exact` that is true, it always writes that
/// many, and decoding need not wait for a GPU to tell the count.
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

inline void require_ratio(std::string_view codec, double ratio) {
  if (!is_finite(ratio) || ratio <= 0 || ratio > 1)
    throw InvalidArgument(text("the ", codec, " ratio is ", ratio, ". It must be in (0, 1]."));
}

template <Device D>
std::size_t select_largest(D& device, std::size_t k, std::span<const float> values,
                           std::span<std::uint32_t> indices, std::span<float> kept) {
  device.select_largest(values, indices.first(k), kept.first(k));
  return k;
}

inline void require_rising(std::span<const std::uint32_t> indices, std::size_t limit) {
  if (indices.back() >= limit) refuse_index(indices.back(), limit);
  const auto* before = std::adjacent_find(indices.data(), &indices.back() + 1, std::greater_equal());
  if (before <= &indices.back())
    throw InvalidArgument(
        text("a selector wrote index ", before[1], " after ", before[0], ". Indices must rise."));
}

struct ZeroAt {
  const std::uint32_t* indices;
  float* values;

  GRADWIRE_INLINE void operator()(std::size_t i) const { values[indices[i]] = 0; }
};

}  // namespace detail

/// `selector | codec`. A message is a 32-bit count, that many indices in an `IndexCode`, then the kept values
/// as the codec encodes them.
template <detail::SizesSelections S, detail::SizesMessages C>
struct Chain {
  S selector;
  C codec;

  /// For gradwire's own use.
  GRADWIRE_COLD [[nodiscard]] detail::CodecTraits traits() const {
    const detail::CodecTraits first = detail::traits_of(selector);
    const detail::CodecTraits second = detail::traits_of(codec);
    if (second.correction || second.low_rank) {
      throw InvalidArgument(detail::text(detail::in_quotes(second.description), " cannot follow ",
                                         detail::in_quotes(first.description), ": it needs whole tensors."));
    }
    return {.description = second.identity ? first.description : first.description + "+" + second.description,
            .feedback = true,
            .correction = first.correction};
  }

  [[nodiscard]] std::size_t max_bytes(std::size_t count) const {
    if (count > std::numeric_limits<std::uint32_t>::max()) {
      throw InvalidArgument(detail::text("a sparse codec takes fewer than 2^32 values at once, not ", count,
                                         ". Add so large a tensor in parts."));
    }
    const std::size_t most = selector.max_kept(count);
    return head_bytes(most, count) + codec.max_bytes(most);
  }

  template <Device D>
    requires Selector<S, D> && Codec<C, D>
  std::size_t encode(D& device, std::span<const float> values, std::span<std::byte> message,
                     std::uint64_t seed) const {
    detail::require_message_room(message, max_bytes(values.size()));
    const std::size_t most = selector.max_kept(values.size());
    const auto kept = device.template scratch<float>(most);
    const auto indices = device.template scratch<std::uint32_t>(most);
    const std::size_t count = selector.select(device, values, indices.span(), kept.span());
    const auto words = detail::elements_in<std::uint32_t>(message);
    device.write(static_cast<std::uint32_t>(count), words.data());
    const std::size_t head = head_bytes(count, values.size());
    if (count == 0) return head;
    if constexpr (std::same_as<D, Host>) detail::require_rising(indices.span().first(count), values.size());
    detail::IndexCode(count, values.size()).encode(device, indices.span(), words.subspan(1));
    const std::span<const float> chosen = kept.span().first(count);
    return head + codec.encode(device, chosen, message.subspan(head), seed);
  }

  template <Device D>
    requires Codec<C, D>
  void decode_add(D& device, std::span<const std::byte> message, float factor, std::span<float> sums) const {
    // Taken for an empty message too, so that the first full one does not allocate.
    const auto room = device.template scratch<float>(selector.max_kept(sums.size()));
    with_indices(device, message, sums.size(), [&](std::span<const std::uint32_t> indices) {
      const std::span<float> kept = room.span().first(indices.size());
      device.zero(std::as_writable_bytes(kept));
      codec.decode_add(device, message.subspan(head_bytes(kept.size(), sums.size())), 1.0f, kept);
      device.scatter_add(indices, kept, factor, sums);
    });
  }

  // For gradwire's own use.

  /// How many of `length` values a message carries.
  template <Device D>
  std::size_t kept_in(D& device, std::span<const std::byte> message, std::size_t length) const {
    if (message.size() < sizeof(std::uint32_t)) detail::refuse_message(message, length);
    const std::size_t most = selector.max_kept(length);
    const std::size_t count = detail::ExactSelector<S>
                                  ? most
                                  : device.read(detail::elements_in<const std::uint32_t>(message).data());
    const std::size_t head = head_bytes(count, length);
    if (count > most || (count == 0 ? message.size() != head : message.size() <= head))
      detail::refuse_message(message, length);
    return count;
  }

  /// Clears the values whose indices this rank's own message carries.
  template <Device D>
  void zero_kept(D& device, std::span<const std::byte> message, std::span<float> values) const {
    with_indices(device, message, values.size(), [&](std::span<const std::uint32_t> indices) {
      device.for_indices(indices.size(), detail::ZeroAt{indices.data(), values.data()});
    });
  }

  [[nodiscard]] Chain at_stage(int stage) const
    requires detail::WarmsUp<S>
  {
    return {selector.at_stage(stage), codec};
  }

 private:
  static std::size_t head_bytes(std::size_t kept, std::size_t length) {
    return (1 + detail::IndexCode(kept, length).words()) * sizeof(std::uint32_t);
  }

  template <Device D>
  void with_indices(D& device, std::span<const std::byte> message, std::size_t length,
                    detail::FunctionRef<void(std::span<const std::uint32_t>)> use) const {
    const auto room = device.template scratch<std::uint32_t>(selector.max_kept(length));
    const std::span<std::uint32_t> indices = room.span().first(kept_in(device, message, length));
    if (indices.empty()) return;
    detail::IndexCode(indices.size(), length)
        .decode(device, detail::elements_in<const std::uint32_t>(message).subspan(1), indices);
    use(indices);
  }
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

/// For gradwire's own use: members by which a selector alone is a codec, which sends the kept values as
/// floats. A base class for them would break `TopK{0.01}`.
#define GRADWIRE_SELECTOR_AS_CODEC                                                                     \
  [[nodiscard]] auto as_chain() const { return *this | Dense{}; }                                      \
  [[nodiscard]] std::size_t max_bytes(std::size_t count) const { return as_chain().max_bytes(count); } \
  template <Device D>                                                                                  \
  std::size_t encode(D& device, std::span<const float> values, std::span<std::byte> message,           \
                     std::uint64_t seed) const {                                                       \
    return as_chain().encode(device, values, message, seed);                                           \
  }                                                                                                    \
  template <Device D>                                                                                  \
  void decode_add(D& device, std::span<const std::byte> message, float factor, std::span<float> sums)  \
      const {                                                                                          \
    as_chain().decode_add(device, message, factor, sums);                                              \
  }
