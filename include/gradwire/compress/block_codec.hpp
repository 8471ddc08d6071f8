#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

#include "gradwire/compress/codec.hpp"
#include "gradwire/device/block_layout.hpp"

namespace gradwire::detail {

/// The codec of a format: the format is the formula, and the device supplies the loop.
template <BlockFormat Format>
struct BlockCodec {
  static constexpr std::size_t fixed_block = block_length;

  static std::string describe() { return Format::describe(); }
  static constexpr std::size_t max_bytes(std::size_t count) { return BlockLayout<Format>::bytes(count); }

  template <Device D>
  static std::size_t encode(D& device, std::span<const float> values, std::span<std::byte> message,
                            std::uint64_t seed) {
    require_message_room(message, max_bytes(values.size()));
    device.template encode_blocks<Format>(values, message, seed);
    return max_bytes(values.size());
  }

  template <Device D>
  static void decode_add(D& device, std::span<const std::byte> message, float factor, std::span<float> sums) {
    if (message.size() != max_bytes(sums.size())) refuse_message(message, sums.size());
    device.template add_blocks<Format>(message, factor, sums);
  }
};

}  // namespace gradwire::detail
