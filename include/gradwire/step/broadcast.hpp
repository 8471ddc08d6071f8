#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "gradwire/comm/byte_stream.hpp"
#include "gradwire/comm/channel.hpp"
#include "gradwire/core/algorithms.hpp"
#include "gradwire/step/any_parameters.hpp"

namespace gradwire::detail {

/// Gives all ranks rank 0's weights and buffers, unless they are known to be `equal`.
GRADWIRE_COLD inline void broadcast_tensors(Channel& channel, TensorTable& table, bool equal = false) {
  const std::size_t parameters = table.parameters().size();
  const auto bytes_of = [&](std::size_t i) {
    return (i < parameters ? table.parameters()[i] : table.buffers()[i - parameters]).weights.bytes();
  };
  if (channel.rank() != 0) table.status().torn = true;
  if (!equal) channel.device().broadcast(parameters + table.buffers().size(), bytes_of, 0);
  table.status().restored_best = false;
  table.note_rewrite();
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
