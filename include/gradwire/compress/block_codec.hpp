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
    device.template encode_blocks<Format>(values, message, seed);
    return max_bytes(values.size());
  }

  template <Device D>
  static void decode_add(D& device, std::span<const std::byte> message, float factor, std::span<float> sums) {
    if (message.size() != max_bytes(sums.size())) detail::refuse_message(message, sums.size());
    device.template add_blocks<Format>(message, factor, sums);
  }

  static void decode(std::same_as<Host> auto& host, std::span<const std::byte> message,
                     std::span<float> values) {
    if (message.size() != max_bytes(values.size())) detail::refuse_message(message, values.size());
    host.template decode_blocks<Format>(message, values);
  }
};

}  // namespace gradwire
