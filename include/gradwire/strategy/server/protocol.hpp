#pragma once

// A worker sends each server a request and then waits for all their replies. Either may have a payload.

#include <cstddef>
#include <cstdint>
#include <limits>
#include <span>

#include "gradwire/comm/group.hpp"
#include "gradwire/core/range.hpp"
#include "gradwire/optim/knobs.hpp"
#include "gradwire/step/round.hpp"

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
  push,  ///< Its payload is a `PushPayload`, unless it has nothing to give.
  pull,
  ping,            ///< A sign of life.
  check_for_stop,  ///< Within a period, to ask for a stop or to learn of one.
  barrier,         ///< The reply's payload has a byte for each worker, which is 1 if it came.
  reassign,        ///< The same.
  read,            ///< A range of one of the server's arrays.
  write,
  leave  ///< It has no reply.
};

/// The numbers of a server's arrays. The first is its copy of the asking worker's weights, and the
/// optimizer's states follow.
enum Array : int { copy_array = -2, counts_array, weights_array, mean_square_array, first_state_array };

struct Request {
  RequestType type = RequestType::pull;
  bool skip = false;
  bool fault = false;  ///< The gradient is not finite.
  bool stop = false;
  bool exhausted = false;  ///< The worker has run out of batches.
  bool exact = false;      ///< A pull bypasses the codec, or a write holds all of the worker's own weights.
  bool patches = false;    ///< A write of weights whose payload is a patch; see `apply_patch`.
  int array = weights_array;
  int free_channel = 0;     ///< In a meeting: the lowest that this worker has not used.
  std::int64_t step = 0;    ///< Of the worker's turn, or of a meeting.
  std::int64_t pushes = 0;  ///< Those of this worker that were applied, for a codec's warm-up.
  std::int64_t samples = 0;
  std::int64_t lease = 1;        ///< The steps that this worker takes from one check-in to the next.
  double norm = 0, ceiling = 0;  ///< Of its gradient, and of its `InflowLimit`.
  Range range{};                 ///< In the flat layout.
  Knobs knobs{};
  std::uint64_t optimizer = 0;  ///< Its fingerprint.
  std::uint64_t bytes = 0;

  [[nodiscard]] bool has_gradient() const { return samples > 0 && !skip && !fault; }
};

enum class WeightsPayload : std::uint8_t { none, exact, change };

/// Two workers of one round whose optimizers differ.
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
  bool again = false;  ///< The meeting is not complete. This reply only renews the worker's deadline.
  int free_channel = 0;
  Assignment assignment{};
  std::int64_t delay = 0;
  std::int64_t samples = 0;  ///< Of a round, as is the norm.
  double norm = 0;
  double inflow = 0, admitted = 1;  ///< See `Verdict`.
  std::int64_t updates = 0;         ///< Of the server so far.
  OptimizerMismatch mismatch{};
  double to_centre = 0, to_mean = 0;  ///< Squared, and of this server's shard.
  std::uint64_t bytes = 0;
};

/// All that is under way between one worker and one server. A worker has one request open at a time, so a box
/// for each worker is the server's whole queue.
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
  for (Rpc& rpc : rpcs) group.send(to++, std::as_bytes(std::span(&(rpc.*header), 1)));
  group.transfer();
  to = first_peer;
  for (Rpc& rpc : rpcs) group.send(to++, rpc.payload((rpc.*header).bytes));
  group.transfer();
}

template <class Header>
void receive_rpcs(Group& group, int first_peer, std::span<Rpc> rpcs, Header Rpc::*header) {
  int from = first_peer;
  for (Rpc& rpc : rpcs) group.receive(from++, std::as_writable_bytes(std::span(&(rpc.*header), 1)));
  group.transfer();
  from = first_peer;
  for (Rpc& rpc : rpcs) group.receive(from++, rpc.payload((rpc.*header).bytes));
  group.transfer();
}

/// What a server acts on. All servers see the same events in the same order.
struct ServerEvent {
  enum Kind : int { request, loss, tick };

  Kind kind = tick;
  int worker = 0;
};

}  // namespace gradwire::detail
