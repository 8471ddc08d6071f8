#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <type_traits>

#include "gradwire/core/checks.hpp"
#include "gradwire/core/error.hpp"
#include "gradwire/core/tensor_table.hpp"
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
/// - `decode(device, message, values)`, which overwrites where `decode_add` adds, and saves a pass.
/// - `at_step(step)`: the codec to use after so many steps. Its messages must not be longer than at step 0.
/// - `momentum_correction()`, which asks for momentum before it encodes.
/// - `validate()`, which throws on bad settings, and `describe()`, by which ranks compare their settings.
template <class C, class D = Host>
concept Codec = requires(const C codec, D& device, std::span<float> sums, std::span<const float> values,
                         std::span<std::byte> room, std::span<const std::byte> message, std::uint64_t seed) {
  { codec.max_bytes(values.size()) } -> std::convertible_to<std::size_t>;
  { codec.encode(device, values, room, seed) } -> std::convertible_to<std::size_t>;
  codec.decode_add(device, message, 1.0f, sums);
} && std::copy_constructible<C>;  // Last, or a type made from an AnyCodec would ask this of itself.

/// Each rank encodes a velocity in place of its gradient, and clears the velocity of what a selector has sent
/// (Lin et al., 2018). The mean then has momentum already, and optimizers are told not to add theirs.
struct MomentumCorrection {
  /// Unset, it is 0.9. A `GradientSync` cannot see the trainer's optimizer, and needs it stated.
  std::optional<float> momentum{};
  bool nesterov = false;

  [[nodiscard]] float value() const { return momentum.value_or(0.9f); }
};

/// One array for each round of a `MatrixCodec`.
using Factors = std::span<const std::span<float>>;

/// A codec that sends each matrix as a few short factors, which ranks average one after the other.
///
/// - `factor_length(shape, round)` is the length of a round's factor. With 0 for round 0, the tensor travels
///   dense.
/// - `find_factor` writes this rank's `factors[round]`. Those of earlier rounds hold the ranks' means. The
///   last factor starts as the mean of the step before, or as zeros. It may change others, alike on every
///   rank.
/// - `expand` writes some rows of the mean, from `first_row` on, once all factors are means.
///
/// An optional `dense_steps` says how many first steps are not compressed.
template <class C, class D = Host>
concept MatrixCodec = requires(const C codec, D& device, MatrixShape shape, std::size_t round,
                               std::span<float> matrix, Factors factors, std::size_t first_row) {
  { C::rounds } -> std::convertible_to<std::size_t>;
  { codec.factor_length(shape, round) } -> std::convertible_to<std::size_t>;
  codec.find_factor(device, shape, round, matrix, factors);
  codec.expand(device, shape, factors, first_row, matrix);
};

struct Dense;

namespace detail {

inline constexpr std::size_t most_rounds = 4;

/// A codec's optional members, with their defaults.
struct CodecTraits {
  std::string description = "a custom codec";
  std::size_t block = 0;
  bool feedback = false;
  bool identity = false;  ///< Its messages are the values, so ranks can sum them without it.
  bool selects = false;   ///< It is a `Chain`, whose messages list indices and values.
  bool exact = false;     ///< Its messages always take `max_bytes`.
  std::optional<MomentumCorrection> correction{};
  std::size_t rounds = 0;  ///< Of a `MatrixCodec`, as is the next.
  std::int64_t dense_steps = 0;
  double kept_share = 1;  ///< The most that it selects of many values, or 0 if that changes by step.
  bool by_owner = false;  ///< See `TopK`.
  /// It is known to work through the device's calls alone. Any other codec may launch kernels on a stream
  /// that it knows of, so a GPU must not hold back those around it.
  bool built_in = false;

  /// Whether the mean has momentum already, which an optimizer must not add again.
  [[nodiscard]] bool adds_momentum() const { return correction && correction->value() > 0; }
};

template <class C>
concept FixedSize = requires { C::fixed_block; };

template <class C>
concept HasRounds = requires(const C codec, MatrixShape shape) { codec.factor_length(shape, C::rounds); };

template <class C>
concept NamesItselfBuiltin = std::same_as<C, typename C::Builtin>;

/// A `BlockCodec`, or a codec that derives from one and keeps its calls.
template <class C>
concept KeepsBlockCalls = requires {
  requires& C::template encode<Host> == &C::Blocks::template encode<Host>;
  requires& C::template decode_add<Host> == &C::Blocks::template decode_add<Host>;
  requires& C::template decode<Host> == &C::Blocks::template decode<Host>;
};

/// One that derives from `Dense` only inherits them, and must not pass for the identity.
template <class C>
concept StatesItsTraits = requires(const C codec) {
  { codec.traits() } -> std::convertible_to<CodecTraits>;
} && (std::same_as<C, Dense> || !std::is_base_of_v<Dense, C>);

/// Also checks the codec's settings.
template <class C>
CodecTraits traits_of(const C& codec) {
  if constexpr (StatesItsTraits<C>) {
    CodecTraits traits = codec.traits();
    traits.built_in = traits.built_in && NamesItselfBuiltin<C>;
    return traits;
  } else {
    CodecTraits traits;
    if constexpr (requires { codec.validate(); }) codec.validate();
    if constexpr (requires { codec.describe(); }) traits.description = codec.describe();
    if constexpr (FixedSize<C>) traits.block = C::fixed_block;
    traits.exact = FixedSize<C>;
    traits.built_in = NamesItselfBuiltin<C> || KeepsBlockCalls<C>;
    if constexpr (requires { codec.feedback; }) traits.feedback = codec.feedback;
    if constexpr (requires { codec.momentum_correction(); }) {
      traits.correction = codec.momentum_correction();
      require_fraction("a codec's momentum", traits.correction->value());
      traits.feedback = true;
    }
    if constexpr (HasRounds<C>) {
      static_assert(C::rounds > 0 && C::rounds <= most_rounds, "a MatrixCodec has 1 to 4 rounds");
      traits.rounds = C::rounds;
      if constexpr (requires { codec.dense_steps; }) traits.dense_steps = codec.dense_steps;
    }
    return traits;
  }
}

/// Returns `used`, the bytes in which a codec has encoded `count` values, unless they break its `bound`.
inline std::size_t checked_length(const CodecTraits& codec, std::size_t count, std::size_t used,
                                  std::size_t bound) {
  if (used == bound || (used < bound && !codec.exact)) return used;
  throw Error(text(codec.description, " encoded ", count, " values in ", used,
                   " bytes, but its max_bytes says ", bound, "."));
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
