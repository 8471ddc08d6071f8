#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "gradwire/compress/codec.hpp"
#include "gradwire/device/arithmetic.hpp"

namespace gradwire {

/// No compression. Ranks sum the gradients where they lie, in the precision of the `Parameters`.
struct Dense {
  // For gradwire's own use.
  using Builtin = Dense;
  static detail::CodecTraits traits() {
    return {.description = "none", .block = 1, .identity = true, .exact = true, .built_in = true};
  }
  static constexpr std::size_t max_bytes(std::size_t count) { return count * sizeof(float); }

  template <Device D>
  static std::size_t encode(D& device, std::span<const float> values, std::span<std::byte> message,
                            std::uint64_t /*seed*/) {
    detail::require_message_room(message, values.size_bytes());
    device.copy(std::as_bytes(values), message);
    return values.size_bytes();
  }

  template <Device D>
  static void decode_add(D& device, std::span<const std::byte> message, float factor, std::span<float> sums) {
    if (message.size() != sums.size_bytes()) detail::refuse_message(message, sums.size());
    device.for_each(detail::AddScaled<float>{factor}, detail::elements_in<const float>(message), sums);
  }
};

}  // namespace gradwire
