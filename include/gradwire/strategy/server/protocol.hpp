#pragma once

// A worker sends each server a request and then waits for all their replies. Each message is a header of
// fixed size, followed by a payload whose length the header gives.

#include <cstddef>
#include <cstdint>
#include <limits>
#include <span>

#include "gradwire/comm/group.hpp"
#include "gradwire/core/copy.hpp"
#include "gradwire/core/range.hpp"
#include "gradwire/optim/knobs.hpp"
#include "gradwire/step/step_agreement.hpp"

namespace gradwire::detail {

inline constexpr std::int64_t never = std::numeric_limits<std::int64_t>::max();

/// The batch that a worker is to compute next: the one that rank `data_rank` would have at `step` if all
/// workers went in lock-step. Fast workers thus take over the batches of slow ones.
struct Assignment {
  static constexpr int no_batch = -1;

  std::int64_t step = 0;
  std::int64_t first = 0;      ///< No later assignment to this worker lies before this step.
  std::int64_t stop = never;   ///< All workers stop before this step, since one has asked for that.
  std::int64_t report_by = 1;  ///< The worker must ask the servers about a stop before this step.
  int data_rank = no_batch;
  bool over = false;  ///< All workers have run out of batches before `step`.
};

enum class RequestType : std::uint8_t {
  push,  ///< The payload is a `PushPayload`, or empty if the worker has no gradient.
  pull,
  ping,            ///< Shows that the worker is alive.
  check_for_stop,  ///< Asks for a stop, or learns of one, between two pushes.
  barrier,         ///< The reply's payload has a byte for each worker, which is 1 if that worker came.
  reassign,        ///< A barrier after which batches are assigned anew.
  read,            ///< Reads a range of one of the server's arrays.
  write,
  leave  ///< This request gets no reply.
};

/// The numbers of a server's arrays. `copy_array` is the server's copy of the requesting worker's weights,
/// and the optimizer's states start at `first_state_array`.
enum Array : int { copy_array = -2, counts_array, weights_array, mean_square_array, first_state_array };

struct Request {
  RequestType type = RequestType::pull;
  bool skip = false;
  bool fault = false;  ///< The gradient is not finite.
  bool stop = false;
  bool exhausted = false;  ///< The worker has run out of batches.
  bool exact = false;      ///< A pull bypasses the codec, or a write holds all of the worker's own weights.
  bool patches = false;    ///< The payload of this write is a patch; see `apply_patch`.
  int array = weights_array;
  int free_channel = 0;     ///< At a barrier, the lowest channel id that this worker has not used.
  std::int64_t step = 0;    ///< The step of the worker's assignment, or of a barrier.
  std::int64_t pushes = 0;  ///< The number of this worker's applied pushes, for a codec's warm-up.
  std::int64_t samples = 0;
  std::int64_t lease = 1;  ///< The steps that this worker takes between two checks for a stop.
  /// The gradient's norm, and the ceiling of the worker's `InflowLimit`.
  double norm = 0, ceiling = 0;
  Range range{};  ///< The range of the flat layout to read or write.
  Knobs knobs{};
  std::uint64_t optimizer = 0;  ///< The fingerprint of the worker's optimizer.
  std::uint64_t bytes = 0;

  [[nodiscard]] bool has_gradient() const { return samples > 0 && !skip && !fault; }
};

enum class WeightsPayload : std::uint8_t { none, exact, change };

/// Names two workers of one round whose optimizers differ. There is no mismatch if `first` equals `other`.
struct OptimizerMismatch {
  int first = 0, other = 0;
  float first_lr = 0, other_lr = 0;

  void require_none() const {
    if (first != other) throw Mismatch(optimizers_differ(first, first_lr, other, other_lr));
  }
};

struct Reply {
  WeightsPayload weights = WeightsPayload::none;  ///< What the payload holds.
  bool applied = false;
  bool dropped = false;
  /// The barrier is not complete, and this reply only renews the worker's deadline.
  bool again = false;
  int free_channel = 0;
  Assignment assignment{};
  std::int64_t delay = 0;
  std::int64_t samples = 0;  ///< The samples of the whole round, which `norm` also covers.
  double norm = 0;
  double inflow = 0, admitted = 1;  ///< See `Verdict`.
  std::int64_t updates = 0;         ///< The number of updates that the server has applied.
  OptimizerMismatch mismatch{};
  double to_centre = 0, to_mean = 0;  ///< The worker's squared distances within this server's shard.
  std::uint64_t bytes = 0;
};

/// The buffers of one remote call between a worker and a server. A worker has one request open at a time, so
/// one `Rpc` for each worker is the server's whole queue.
struct Rpc {
  explicit Rpc(std::size_t bytes) : room(allocate_on_host<std::byte>(bytes)) {}

  [[nodiscard]] std::span<std::byte> payload(std::uint64_t bytes) const {
    if (bytes <= room.size()) return room.span().first(bytes);
    throw Mismatch(text("a rank announced ", bytes, " bytes, where at most ", room.size(), " can come."));
  }

  Request request;
  Reply reply;
  Buffer<std::byte> room;
};

/// Sends the `header` of each call, its request or its reply, and then its payload, without waiting for an
/// answer in between. Call i goes to rank `first_peer + i`.
template <class Header>
void send_rpcs(Group& group, int first_peer, std::span<Rpc> rpcs, Header Rpc::*header) {
  int to = first_peer;
  for (Rpc& rpc : rpcs) group.send(to++, object_bytes(rpc.*header));
  group.transfer(Lane::direct);
  to = first_peer;
  for (Rpc& rpc : rpcs) group.send(to++, rpc.payload((rpc.*header).bytes));
  group.transfer(Lane::direct);
}

template <class Header>
void receive_rpcs(Group& group, int first_peer, std::span<Rpc> rpcs, Header Rpc::*header) {
  int from = first_peer;
  for (Rpc& rpc : rpcs) group.receive(from++, object_bytes(rpc.*header));
  group.transfer(Lane::direct);
  from = first_peer;
  for (Rpc& rpc : rpcs) group.receive(from++, rpc.payload((rpc.*header).bytes));
  group.transfer(Lane::direct);
}

/// An input of the server's state machine. All servers see the same events in the same order.
struct ServerEvent {
  enum Kind : int { request, loss, tick };

  Kind kind = tick;
  int worker = 0;
};

}  // namespace gradwire::detail
