// Notices weights that differ between ranks, as they do after one rank alone has written to its own.

#pragma once

#include <cstring>
#include <span>
#include <vector>

#include "gradwire/comm/agreement.hpp"
#include "gradwire/core/algorithms.hpp"
#include "gradwire/device/arithmetic.hpp"
#include "gradwire/step/any_parameters.hpp"

namespace gradwire::detail {

/// Each word of a cache line is turned by another amount, so that equal changes to several do not cancel.
GRADWIRE_INLINE std::uint64_t hash_of_line(const std::byte* line, std::uint64_t key) {
  GRADWIRE_UNROLL
  for (unsigned i = 0; i < cache_line / sizeof key; ++i) {
    std::uint64_t word = 0;
    std::memcpy(&word, line + i * sizeof word, sizeof word);
    key += word << (7 * i + 1) | word >> (63 - 7 * i);
  }
  return mix64(key);
}

/// A hash that keeps up with memory, since no cache line waits for the one before it. Pieces of an array that
/// each give their `place` in it add up to a hash of the whole.
GRADWIRE_INLINE std::uint64_t checksum(const std::byte* bytes, std::size_t size, std::size_t place = 0) {
  constexpr std::uint64_t odd = 0x9e37'79b9'7f4a'7c15;
  const auto key_of = [place](std::size_t line) { return (place + line + cache_line) * odd; };
  std::uint64_t sum = 0;
  std::size_t at = 0;
#if defined(__CUDA_ARCH__)
  // Without this promise a GPU reads byte by byte.
  for (; reinterpret_cast<std::uintptr_t>(bytes) % 16 == 0 && at + cache_line <= size; at += cache_line)
    sum += hash_of_line(static_cast<const std::byte*>(__builtin_assume_aligned(bytes + at, 16)), key_of(at));
#else
  // A core reads four streams from memory a quarter faster than one.
  const std::size_t quarter = size / (4 * cache_line) * cache_line;
  for (; at < quarter; at += cache_line) {
    GRADWIRE_UNROLL
    for (std::size_t i = 0; i < 4; ++i) {
      prefetch_ahead(bytes, at + i * quarter);
      sum += hash_of_line(bytes + at + i * quarter, key_of(at + i * quarter));
    }
  }
  at = 4 * quarter;
#endif
  for (; at + cache_line <= size; at += cache_line) sum += hash_of_line(bytes + at, key_of(at));
  std::uint64_t key = (place + at) * odd;
  for (; at + 2 <= size; at += 2) {
    std::uint16_t half = 0;
    std::memcpy(&half, bytes + at, sizeof half);
    sum += mix64((key += 2 * odd) + half);
  }
  for (; at < size; ++at) sum += mix64((key += odd) + static_cast<std::uint8_t>(bytes[at]));
  return sum;
}

/// Calls `use(chunk, place)` on an array on any device, piece by piece in host memory.
inline void read_in_chunks(const AnyParameters& parameters, View values,
                           FunctionRef<void(View, std::size_t)> use) {
  const std::size_t width = size_of(values.type()), length = std::min(values.size(), (4 << 20) / width);
  const Buffer<std::byte> room = allocate_on_host<std::byte>(length * width);
  for (std::size_t at = 0; at < values.size(); at += length)
    use(parameters.fetch(values.subview(at, std::min(length, values.size() - at)), room.span()), at * width);
}

GRADWIRE_COLD inline std::uint64_t checksum_of(const AnyParameters& parameters, View values) {
  std::uint64_t sum = 0;
  read_in_chunks(parameters, values, [&](View chunk, std::size_t place) {
    sum += checksum(chunk.bytes().data(), chunk.bytes().size(), place);
  });
  return sum;
}

/// Of all weights and buffers.
GRADWIRE_COLD inline std::uint64_t checksum_of(const AnyParameters& parameters) {
  std::uint64_t sum = 0;
  parameters.for_each(
      [&](const Tensor& tensor) { sum = derive(sum, checksum_of(parameters, tensor.weights)); });
  return sum;
}

/// Part of an operation of `channel`. It throws a `Mismatch` that names the first tensor whose hash differs.
GRADWIRE_COLD inline void require_same_hashes(Channel& channel, std::span<const Tensor> tensors,
                                              FunctionRef<std::uint64_t(const Tensor&)> hash_of) {
  Agreement agreement;
  for (const Tensor& tensor : tensors)
    agreement.add(text("the weights of ", in_quotes(tensor.name)), text("hash ", hash_of(tensor)));
  agreement.require(channel,
                    "Change weights in the same way on every rank, or call broadcast_weights after it.");
}

GRADWIRE_COLD inline void require_same_weights(Channel& channel, const AnyParameters& parameters) {
  if (channel.size() == 1) return;
  parameters.follow_weights();
  require_same_hashes(channel, parameters.tensors(),
                      [&](const Tensor& tensor) { return checksum_of(parameters, tensor.weights); });
}

}  // namespace gradwire::detail
