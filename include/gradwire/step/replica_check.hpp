// Notices weights that differ between ranks, as they do after one rank alone has written to its own.

#pragma once

#include <cstring>
#include <limits>
#include <span>
#include <vector>

#include "gradwire/comm/agreement.hpp"
#include "gradwire/comm/byte_stream.hpp"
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

/// Whether floats in host memory hold a NaN or positive infinity. Negative infinity may be a mask.
GRADWIRE_COLD inline bool has_diverged(View values) {
  const auto scan = [bytes = values.bytes()]<class Word>(Word infinity) {
    bool diverged = false;
    for (std::size_t at = 0; at < bytes.size(); at += sizeof(Word)) {
      Word word = 0;
      std::memcpy(&word, &bytes[at], sizeof word);
      diverged |= word == infinity || (word & (std::numeric_limits<Word>::max() >> 1U)) > infinity;
    }
    return diverged;
  };
  switch (values.type()) {
    case DType::f16: return scan(std::uint16_t{0x7c00});
    case DType::bf16: return scan(std::uint16_t{0x7f80});
    case DType::f32: return scan(infinity_bits);
    default: return scan(std::uint64_t{0x7ff} << 52U);
  }
}

/// The first tensor that trains and `has_diverged`, if any.
GRADWIRE_COLD inline const Tensor* first_diverged(const AnyParameters& parameters) {
  parameters.follow_weights();
  for (const Tensor& tensor : parameters.tensors()) {
    bool diverged = false;
    read_in_chunks(parameters, tensor.options.frozen ? View() : tensor.weights,
                   [&](View chunk, std::size_t /*place*/) { diverged |= has_diverged(chunk); });
    if (diverged) return &tensor;
  }
  return nullptr;
}

GRADWIRE_COLD [[noreturn]] inline void refuse_torn_weights(std::string_view where = "") {
  throw Error(text("a failure has left the weights", where,
                   " partly written, so they are those of no step. Load a checkpoint."));
}

/// Gives all ranks rank 0's weights and buffers, also if `channel` does not reach their GPUs. It is part of
/// an operation.
GRADWIRE_COLD inline void broadcast_through_host(Channel& channel, const AnyParameters& parameters) {
  const Buffer<std::byte> room = parameters.room_for_one();
  std::size_t bytes = 0;
  parameters.for_each([&](const Tensor& tensor) { bytes += tensor.weights.bytes().size(); });
  const auto broadcast = [&](std::span<std::byte> message) { channel.host().broadcast(message, 0); };
  ByteStream stream(bytes, broadcast);
  if (channel.rank() != 0) parameters.status().torn = true;
  parameters.for_each([&](const Tensor& tensor) {
    channel.rank() == 0
        ? stream.write(parameters.fetch(tensor.weights, room.span()).bytes())
        : parameters.store(tensor.weights, room.span(), [&](View to) { stream.read(to.bytes()); });
  });
  parameters.status().restored_best = false;
  fill_with(parameters.status().replaced, std::uint8_t{0});
  parameters.table().note_rewrite();
}

}  // namespace gradwire::detail
