#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "gradwire/core/error.hpp"
#include "gradwire/device/host.hpp"

namespace gradwire {

/// A stateless map from floats to bytes and back.
///
/// - `max_bytes(n)` bounds the message for n values, and does not fall as n grows.
/// - `encode` gets one or more finite values and that much room, and returns the bytes that it used.
///   `seed` differs by rank, step and message.
/// - `decode_add` adds `factor` times the decoded values to `sums`.
///
/// Messages start on a multiple of four bytes. A codec may also have:
///
/// - `feedback`: true if what it drops must be kept and sent later.
/// - a static `fixed_block`: messages always take `max_bytes`, and values may be cut at multiples of it.
///   Each rank then sums only a part, and traffic does not grow with the number of ranks.
/// - `validate()`, which throws on bad settings, and `describe()`, by which ranks compare their settings.
template <class C, class D = Host>
concept Codec = requires(const C codec, D& device, std::span<float> sums, std::span<const float> values,
                         std::span<std::byte> room, std::span<const std::byte> message, std::uint64_t seed) {
  { codec.max_bytes(values.size()) } -> std::convertible_to<std::size_t>;
  { codec.encode(device, values, room, seed) } -> std::convertible_to<std::size_t>;
  codec.decode_add(device, message, 1.0f, sums);
} && std::copy_constructible<C>;  // Last, or a type made from an AnyCodec would ask this of itself.

namespace detail {

/// What `Dgc` asks of the feedback.
struct Correction {
  static constexpr int stages = 5;  ///< Of the warm-up.

  float momentum = 0;
  bool nesterov = false;
  std::int64_t warm_up_steps = 0;
  bool stated = true;  ///< False if the momentum is only the default.
};

/// What `PowerSgd` asks of the exchange.
struct LowRank {
  std::size_t rank = 0;
  std::int64_t dense_steps = 0;
};

/// A codec's optional members, with their defaults.
struct CodecTraits {
  std::string description = "a custom codec";
  std::size_t block = 0;
  bool feedback = false;
  bool identity = false;  ///< Its messages are the values, so ranks can sum them without it.
  std::optional<Correction> correction{};
  std::optional<LowRank> low_rank{};

  /// Whether the mean has momentum already, which an optimizer must not add again.
  [[nodiscard]] bool adds_momentum() const { return correction && correction->momentum > 0; }
};

template <class C>
concept FixedSize = requires { C::fixed_block; };

// nvcc 13.0 crashes if these stand as requires-expressions in the members that test them.

template <class C>
concept LoneSelector = requires(const C codec) { codec.as_chain(); };

template <class C, class D>
concept CountsKept = requires(const C codec, D& device, std::span<const std::byte> message) {
  codec.kept_in(device, message, message.size());
};

/// `Dgc`, or a chain that starts with it.
template <class C>
concept WarmsUp = requires(const C codec) { codec.at_stage(0); };

/// Also checks the codec's settings.
template <class C>
CodecTraits traits_of(const C& codec) {
  if constexpr (requires {
                  { codec.traits() } -> std::convertible_to<CodecTraits>;
                }) {
    return codec.traits();
  } else {
    CodecTraits traits;
    if constexpr (requires { codec.validate(); }) codec.validate();
    if constexpr (requires { codec.describe(); }) traits.description = codec.describe();
    if constexpr (FixedSize<C>) traits.block = C::fixed_block;
    if constexpr (requires { codec.feedback; }) traits.feedback = codec.feedback;
    return traits;
  }
}

inline void require_message_room(std::span<const std::byte> room, std::size_t needed) {
  if (room.size() < needed) {
    throw InvalidArgument(text("encode got room for ", room.size(), " bytes, and needs ", needed, "."));
  }
}

GRADWIRE_COLD [[noreturn]] inline void refuse_message(std::span<const std::byte> message, std::size_t count) {
  throw Error(text("a message of ", message.size(), " bytes is not an encoding of ", count, " values."));
}

}  // namespace detail
}  // namespace gradwire
