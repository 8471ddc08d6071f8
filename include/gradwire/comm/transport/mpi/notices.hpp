#pragma once

#include <mpi.h>

#include <array>
#include <cstring>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "gradwire/comm/deadline.hpp"
#include "gradwire/comm/transport/mpi/session.hpp"
#include "gradwire/comm/transport/never_free.hpp"

namespace gradwire::detail {

/// News between the ranks of an MPI world, outside all channels: that a channel failed, that a rank is
/// done, or what it waits for. MPI itself tells a waiting rank none of these.
class MpiNotices {
 public:
  static constexpr int tag = 0;
  /// In place of a channel: the rank ends in order, or because of an error.
  static constexpr int leaving = -1;
  static constexpr int dying = -2;

  explicit MpiNotices(MPI_Comm comm) : comm_(comm) {}
  MpiNotices(const MpiNotices&) = delete;
  MpiNotices& operator=(const MpiNotices&) = delete;

  /// MPI may still read the notices that have not left, so their memory is never freed.
  ~MpiNotices() {
    if (!outgoing_->empty()) never_free(std::move(outgoing_));
  }

  /// Does not wait.
  void tell(std::span<const int> peers, int channel, const std::string& cause) {
    Body body{.channel = channel};
    cause.copy(body.cause.data(), body.cause.size() - 1);
    post(peers, body);
  }

  void announce(std::span<const int> peers, const Wait& wait) {
    waits_.update(wait);
    Body body{.channel = waiting};
    static_assert(sizeof wait <= sizeof body.cause);
    std::memcpy(body.cause.data(), &wait, sizeof wait);
    post(peers, body);
    flushed();
  }

  std::vector<Wait> announced() {
    const std::scoped_lock lock(mutex_);
    listen();
    return waits_.all();
  }

  /// Whether all that `tell` posted has left this rank.
  bool flushed() {
    const std::scoped_lock lock(mutex_);
    outgoing_->remove_if([](Outgoing& notice) {
      int done = 0;
      return MPI_Test(&notice.request, &done, MPI_STATUS_IGNORE) != MPI_SUCCESS || done != 0;
    });
    return outgoing_->empty();
  }

  /// Why `channel` has failed, if a rank has said so.
  std::optional<std::string> failure_of(int channel) {
    const std::scoped_lock lock(mutex_);
    listen();
    const auto found = failures_.find(channel);
    return found == failures_.end() ? std::nullopt : std::optional(found->second);
  }

  /// Why `peer` will send nothing more, if it has said so.
  std::optional<std::string> ending_of(int peer) {
    const std::scoped_lock lock(mutex_);
    listen();
    const auto found = endings_.find(peer);
    return found == endings_.end() ? std::nullopt : std::optional(found->second);
  }

  /// Whether any rank has reported an error.
  bool any_failure() {
    const std::scoped_lock lock(mutex_);
    listen();
    return !failures_.empty();
  }

 private:
  /// In place of a channel: the cause holds a `Wait`.
  static constexpr int waiting = -3;

  struct Body {
    int channel = 0;
    std::array<char, 1020> cause{};
  };
  struct Outgoing {
    Body body;
    MPI_Request request = MPI_REQUEST_NULL;
  };

  void post(std::span<const int> peers, const Body& body) {
    const std::scoped_lock lock(mutex_);
    for (const int peer : peers) {
      Outgoing& notice = outgoing_->emplace_back(Outgoing{body});
      MPI_Isend(&notice.body, sizeof(Body), MPI_BYTE, peer, tag, comm_, &notice.request);
    }
  }

  void take_in(int sender, const Body& body) {
    if (body.channel == waiting) {
      Wait wait;
      std::memcpy(static_cast<void*>(&wait), body.cause.data(), sizeof wait);
      return waits_.update(wait);
    }
    if (body.channel < 0) endings_.emplace(sender, body.cause.data());
    if (body.channel != leaving) failures_.emplace(body.channel, body.cause.data());
  }

  /// It takes two misses to be sure: a probe may only make the progress by which the next one finds a
  /// message.
  void listen() {
    for (int misses = 0; misses < 2;) {
      int found = 0;
      MPI_Status status;
      check_mpi(MPI_Iprobe(MPI_ANY_SOURCE, tag, comm_, &found, &status), "MPI_Iprobe");
      misses = found == 0 ? misses + 1 : 0;
      if (found == 0) continue;
      Body body;
      // A message this short has arrived whole, so the receive does not wait.
      check_mpi(MPI_Recv(&body, sizeof body, MPI_BYTE, status.MPI_SOURCE, tag, comm_, MPI_STATUS_IGNORE),
                "MPI_Recv");
      take_in(status.MPI_SOURCE, body);
    }
  }

  MPI_Comm comm_;
  std::mutex mutex_;
  std::unique_ptr<std::list<Outgoing>> outgoing_ = std::make_unique<std::list<Outgoing>>();
  std::map<int, std::string> failures_;
  std::map<int, std::string> endings_;
  WaitTable waits_;
};

}  // namespace gradwire::detail
