#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "gradwire/comm/link.hpp"
#include "gradwire/comm/transport/tcp/stream.hpp"

namespace gradwire::detail {

/// The header of all that ranks send after their meeting. Its body follows it.
struct Frame {
  enum class Kind : std::uint8_t {
    data,       ///< Bytes of a lane, from `offset` on. They may overtake each other on a pair's connections.
    credit,     ///< The receiver of a lane has given memory for its bytes up to `offset`.
    failure,    ///< Why a channel has failed, as text.
    wait,       ///< A `Wait`.
    goodbye,    ///< The rank ends in order, and has sent `offset` bytes of data in all.
    abort,      ///< The same, while an exception unwinds.
    farewell,   ///< The answer to those two, once all of that data has come.
    lost,       ///< From a relay: its connection to rank `offset` has ended.
    control,    ///< For a `MeshWarden`.
    heartbeat,  ///< Keeps TCP's congestion window.
  };

  static constexpr std::size_t longest_cause = 1024;

  Kind kind = Kind::heartbeat;
  Lane lane = Lane::collective;
  std::array<std::uint8_t, 6> unused{};
  std::int32_t from = 0, to = 0;
  std::uint32_t channel = 0;
  std::uint32_t length = 0;
  std::uint64_t offset = 0;

  /// Whether it can be acted on, where ranks go up to `highest`. No memory is set aside before this holds.
  [[nodiscard]] bool is_valid(int highest) const {
    if (std::min(from, to) < 0 || std::max(from, to) > highest || from == to ||
        static_cast<int>(lane) >= lane_count || offset >> 62U != 0)
      return false;
    switch (kind) {
      case Kind::control:
      case Kind::data: return length > 0 && length <= TcpStream::longest_body;
      case Kind::failure: return length > 0 && length <= longest_cause;
      case Kind::wait: return length == sizeof(Wait);
      case Kind::lost: return length == 0 && offset <= static_cast<std::uint64_t>(highest);
      default: return length == 0 && kind <= Kind::heartbeat;
    }
  }
};
static_assert(sizeof(Frame) == 32 && std::has_unique_object_representations_v<Frame>);

}  // namespace gradwire::detail
