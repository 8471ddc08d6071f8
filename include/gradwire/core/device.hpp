#pragma once

#include <concepts>
#include <cstddef>
#include <span>

#include "gradwire/core/buffer.hpp"

namespace gradwire {

class Host;

/// Where tensors live and loops run. Beyond this memory interface, a device supplies the loops that
/// formulas run in; `Host` is the reference for them.
template <class D>
concept Device = std::copyable<D> && requires(D device, std::size_t count, std::span<const std::byte> from,
                                              std::span<std::byte> to) {
  { device.template allocate<float>(count) } -> std::same_as<Buffer<float>>;
  { device.template scratch<float>(count).span() } -> std::same_as<std::span<float>>;
  device.copy(from, to);
  device.fill(to, std::byte{1});
  device.zero(to);
  device.upload(from, to);
  device.download(from, to);
  { device.holds(from) } -> std::same_as<bool>;
};

}  // namespace gradwire
