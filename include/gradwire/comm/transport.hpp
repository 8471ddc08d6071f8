#pragma once

#include <concepts>
#include <cstddef>
#include <span>

#include "gradwire/comm/deadline.hpp"

namespace gradwire {

struct Send {
  int peer = 0;
  std::span<const std::byte> bytes;
};

struct Receive {
  int peer = 0;
  std::span<std::byte> bytes;
};

/// All that a user's own backend needs; `Ring` makes the collectives of it.
///
/// `transfer` progresses the sends and receives together and returns when all are done, calling
/// `deadline.wait_for(peer)` whenever it is idle. It gets at most one send and one receive per peer, none
/// empty and none to itself. A receive has the length of the send that it matches, and between two ranks
/// on one channel, messages keep their order. Different channels may be driven by different threads.
template <class T>
concept Transport = requires(T& transport, int channel, std::span<const Send> sends,
                             std::span<const Receive> receives, Deadline& deadline) {
  { transport.rank() } -> std::convertible_to<int>;
  { transport.size() } -> std::convertible_to<int>;
  transport.transfer(channel, sends, receives, deadline);
};

}  // namespace gradwire
