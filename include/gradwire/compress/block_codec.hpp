#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

#include "gradwire/compress/codec.hpp"
#include "gradwire/device/block_layout.hpp"

namespace gradwire {

/// A codec of fixed-width codes. The format is the formula, and each device supplies the loop and the
/// packing.
template <detail::BlockFormat Format>
struct BlockCodec {
  using Blocks = BlockCodec;  ///< For gradwire's own use.

  static constexpr std::size_t fixed_block = detail::block_length;

  static std::string describe() {
    if constexpr (requires { Format::describe(); }) {
      return Format::describe();
    } else {
      return detail::text("a custom format of ", Format::bits, " bits");
    }
  }
  static constexpr std::size_t max_bytes(std::size_t count) {
    return detail::BlockLayout<Format>::bytes(count);
  }

  template <Device D>
  static std::size_t encode(D& device, std::span<const float> values, std::span<std::byte> message,
                            std::uint64_t seed) {
    detail::require_message_room(message, max_bytes(values.size()));
    if constexpr (std::same_as<D, Host>) {
      if (!encode_weighed(device, values, 1, message, seed))
        throw InvalidArgument("encode got an inf or a NaN.");
    } else {
      device.template encode_blocks<Format>(values, message, seed);
    }
    return max_bytes(values.size());
  }

  template <Device D>
  static void decode_add(D& device, std::span<const std::byte> message, float factor, std::span<float> sums) {
    if (message.size() != max_bytes(sums.size())) detail::refuse_message(message, sums.size());
    device.template add_blocks<Format>(message, factor, sums);
  }

  template <Device D>
  static void decode(D& device, std::span<const std::byte> message, std::span<float> values) {
    if (message.size() != max_bytes(values.size())) detail::refuse_message(message, values.size());
    device.template decode_blocks<Format>(message, values);
  }

  /// For gradwire's own use: encodes `factor` times the values in one pass, or returns false if one is not
  /// finite.
  static bool encode_weighed(std::same_as<Host> auto& host, std::span<const float> values, float factor,
                             std::span<std::byte> message, std::uint64_t seed) {
    return host.template encode_blocks<Format>(values, message, seed, factor);
  }
};

}  // namespace gradwire
