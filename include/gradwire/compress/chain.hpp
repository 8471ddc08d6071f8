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
#include "gradwire/compress/optional_calls.hpp"
#include "gradwire/core/function_ref.hpp"
#include "gradwire/device/lazy_select.hpp"

namespace gradwire {

/// Picks the values that travel. `select` writes at most `max_kept(n)` of them with their indices, in
/// rising order of index, and returns their number. With a static `exact` that is true, it always writes that
/// many, and decoding need not wait for a GPU to tell the count.
///
/// A selector may say what it keeps, so that a step on the host can select while it adds the residual,
/// without `select`: a static `largest` that is true for the `max_kept(n)` largest magnitudes, ties to the
/// lower index, or `least_kept()` for all values but zeros that reach that magnitude.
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

template <class S>
concept MaySelectByOwner = requires(const S selector) { selector.by_owner; };

/// A selector that derives from a built-in one and has a `select` of its own must not be bypassed.
template <class S>
concept MeansWhatItInherits = !requires { typename S::Builtin; } || requires {
  requires& S::template select<Host> == &S::Builtin::template select<Host>;
};

template <class S>
concept KeepsLargest = requires { requires S::largest; } && MeansWhatItInherits<S>;

template <class S>
concept KeepsAtLeast = requires(const S selector) { selector.least_kept(); } && MeansWhatItInherits<S>;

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

}  // namespace detail

/// `selector | codec`. A message is a 32-bit count, that many indices in an `IndexCode`, then the kept values
/// as the codec encodes them.
template <detail::SizesSelections S, detail::SizesMessages C>
struct Chain {
  S selector;
  C codec;

  // For gradwire's own use.
  using Builtin = Chain;
  GRADWIRE_COLD [[nodiscard]] detail::CodecTraits traits() const {
    const detail::CodecTraits first = detail::traits_of(selector);
    const detail::CodecTraits second = detail::traits_of(detail::as_codec(codec));
    if (second.correction || second.rounds > 0) {
      throw InvalidArgument(detail::text(detail::in_quotes(second.description), " cannot follow ",
                                         detail::in_quotes(first.description), ": it needs whole tensors."));
    }
    bool by_owner = false;
    if constexpr (detail::MaySelectByOwner<S>) by_owner = selector.by_owner;
    if (by_owner && !second.exact) {
      throw InvalidArgument(detail::text(detail::in_quotes(second.description), " cannot follow ",
                                         detail::in_quotes(first.description),
                                         ", whose messages have a fixed size."));
    }
    constexpr std::size_t many = 1U << 20U;
    const std::size_t kept = selector.max_kept(many);
    const bool warms_up = detail::codec_at(selector, 0).max_kept(many) != kept;
    return {.description = second.identity ? first.description : first.description + "+" + second.description,
            .feedback = true,
            .selects = true,
            .exact = detail::ExactSelector<S> && second.exact,
            .correction = first.correction,
            .kept_share = warms_up ? 0 : static_cast<double>(kept) / many * second.kept_share,
            .by_owner = by_owner,
            .built_in = first.built_in && second.built_in};
  }

  [[nodiscard]] std::size_t max_bytes(std::size_t count) const {
    if (count > std::numeric_limits<std::uint32_t>::max()) {
      throw InvalidArgument(detail::text("a sparse codec takes fewer than 2^32 values at once, not ", count,
                                         ". Add so large a tensor in parts."));
    }
    const std::size_t most = selector.max_kept(count);
    return head_bytes(most, count) + detail::unsliced(codec).max_bytes(most);
  }

  template <Device D>
    requires Selector<S, D> && Codec<C, D>
  std::size_t encode(D& device, std::span<const float> values, std::span<std::byte> message,
                     std::uint64_t seed) const {
    return encode_selection(device, values.size(), message, seed, [&](auto indices, auto kept) {
      return selector.select(device, values, indices, kept);
    });
  }

  template <Device D>
    requires Codec<C, D>
  void decode_add(D& device, std::span<const std::byte> message, float factor, std::span<float> sums) const {
    // Taken for an empty message too, so that the first full one does not allocate.
    const auto kept = device.template scratch<float>(most_kept(sums.size()));
    const auto indices = device.template scratch<std::uint32_t>(kept.span().size());
    const std::size_t count = unpack(device, message, sums.size(), indices.span(), kept.span());
    if (count > 0) device.scatter_add(indices.span().first(count), kept.span().first(count), factor, sums);
  }

  [[nodiscard]] auto at_step(std::int64_t step) const
    requires detail::ChangesByStep<S> || detail::ChangesByStep<C>
  {
    return Chain{detail::codec_at(selector, step), detail::codec_at(codec, step)};
  }

  // For gradwire's own use.

  [[nodiscard]] std::size_t most_kept(std::size_t length) const { return selector.max_kept(length); }

  /// `encode` for values that are still to be written.
  template <Device D>
  std::size_t encode_lazy(D& device, const detail::LazyValues<D>& lazy, std::span<std::byte> message,
                          std::uint64_t seed) const {
    return encode_selection(
        device, lazy.values.size(), message, seed, [&](auto indices, auto kept) -> std::size_t {
          if constexpr (std::same_as<D, Host> && detail::KeepsLargest<S>) {
            return detail::select_largest(device, lazy, {indices, kept});
          } else if constexpr (std::same_as<D, Host> && detail::KeepsAtLeast<S>) {
            return detail::select_at_least(device, lazy, selector.least_kept(), {indices, kept});
          } else {
            lazy.write_all(device);
            return selector.select(device, std::span<const float>(lazy.values), indices, kept);
          }
        });
  }

  /// Writes the indices and the values of a message about `length` values, and returns their number.
  template <Device D>
  std::size_t unpack(D& device, std::span<const std::byte> message, std::size_t length,
                     std::span<std::uint32_t> indices, std::span<float> kept) const {
    const std::size_t count = kept_in(device, message, length);
    if (count == 0) return 0;
    detail::require_room(std::min(indices.size(), kept.size()), count);
    detail::IndexCode(count, length)
        .decode(device, detail::elements_in<const std::uint32_t>(message).subspan(1), indices.first(count));
    detail::decode(device, detail::unsliced(codec), message.subspan(head_bytes(count, length)),
                   kept.first(count));
    return count;
  }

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

 private:
  static std::size_t head_bytes(std::size_t kept, std::size_t length) {
    return (1 + detail::IndexCode(kept, length).words()) * sizeof(std::uint32_t);
  }

  template <Device D>
  std::size_t encode_selection(
      D& device, std::size_t length, std::span<std::byte> message, std::uint64_t seed,
      detail::FunctionRef<std::size_t(std::span<std::uint32_t>, std::span<float>)> select) const {
    detail::require_message_room(message, max_bytes(length));
    const auto kept = device.template scratch<float>(most_kept(length));
    const auto indices = device.template scratch<std::uint32_t>(kept.span().size());
    const std::size_t count = select(indices.span(), kept.span());
    const auto words = detail::elements_in<std::uint32_t>(message);
    device.write(static_cast<std::uint32_t>(count), words.data());
    const std::size_t head = head_bytes(count, length);
    if (count == 0) return head;
    if constexpr (std::same_as<D, Host>) detail::require_rising(indices.span().first(count), length);
    detail::IndexCode(count, length).encode(device, indices.span(), words.subspan(1));
    const std::span<const float> chosen = kept.span().first(count);
    return head + detail::unsliced(codec).encode(device, chosen, message.subspan(head), seed);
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
#define GRADWIRE_SELECTOR_AS_CODEC(Self)                                                               \
  using Builtin = Self;                                                                                \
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
