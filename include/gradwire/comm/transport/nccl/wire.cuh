#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "gradwire/comm/group.hpp"
#include "gradwire/comm/transport/nccl/communicator.cuh"

namespace gradwire::detail {

/// The arguments of one of NCCL's own collectives.
struct NcclCollective {
  enum class Kind : std::uint8_t { broadcast, all_gather, reduce, all_reduce, reduce_scatter };

  Kind kind;
  const void* in;
  void* out;
  std::size_t count;
  int root = 0;
  ncclDataType_t type = ncclUint8;
  ncclRedOp_t op = ncclSum;

  ncclResult_t operator()(ncclComm_t comm, cudaStream_t stream) const {
    switch (kind) {
      case Kind::broadcast: return ncclBroadcast(in, out, count, type, root, comm, stream);
      case Kind::all_gather: return ncclAllGather(in, out, count, type, comm, stream);
      case Kind::reduce: return ncclReduce(in, out, count, type, op, root, comm, stream);
      case Kind::all_reduce: return ncclAllReduce(in, out, count, type, op, comm, stream);
      case Kind::reduce_scatter: break;
    }
    return ncclReduceScatter(in, out, count, type, op, comm, stream);
  }
};

/// One channel's way to a communicator. It only notes the rounds that are started. When one is to be
/// finished, it queues all of them as one group, and returns once that is on the stream. NCCL has no tags, so
/// channels and lanes share one order, which is the same on all ranks because they meet on the host before
/// each operation.
///
/// Within a process, a call such as cudaMalloc may wait for a kernel of NCCL on any GPU, and keep other
/// threads from launching the kernels that this one waits for. So ranks that are threads shake hands before
/// and after each group, and none makes such a call while only some have launched.
class NcclWire final : public Wire {
 public:
  NcclWire(std::shared_ptr<Communicator> nccl, Stream stream, Group& host)
      : nccl_(std::move(nccl)),
        stream_(std::move(stream)),
        host_(host),
        greetings_(nccl_->members().size()) {}

  [[nodiscard]] const Communicator& nccl() const { return *nccl_; }

  /// It becomes part of the next round that is started.
  void note(const NcclCollective& collective) {
    if (collective.count > 0) collectives_.push_back(collective);
  }

  Ticket start(std::span<const Send> sends, std::span<const Receive> receives,
               Deadline& /*deadline*/) override {
    sends_.insert(sends_.end(), sends.begin(), sends.end());
    receives_.insert(receives_.end(), receives.begin(), receives.end());
    return ++started_;
  }

  void finish(Ticket ticket, Deadline& deadline) override {
    if (ticket <= finished_) return;
    finished_ = started_;
    if (collectives_.empty() && sends_.empty() && receives_.empty()) return;
    nccl_->require_free(stream_, deadline.operation());
    stream_.flush();  // The first launch of a kernel loads it, which may wait like cudaMalloc.
    shake_hands(deadline);
    nccl_->queue(stream_, deadline, &host_.wire(), [&, this](ncclComm_t comm, cudaStream_t stream) {
      for (const NcclCollective& collective : collectives_)
        check_nccl(collective(comm, stream), "queue a collective");
      SendsAndReceives{*nccl_, sends_, receives_}(comm, stream);
    });
    shake_hands(deadline);
    collectives_.clear();
    sends_.clear();
    receives_.clear();
  }

  void transfer(Lane /*lane*/, std::span<const Send> sends, std::span<const Receive> receives,
                Deadline& deadline) override {
    finish(start(sends, receives, deadline), deadline);
  }

  /// So much travels in one group, and is packed and unpacked in one launch.
  [[nodiscard]] std::size_t window_bytes() const override { return 128 << 20; }

  void fail(const std::string& cause) override {
    if (!cause.empty()) nccl_->fail(cause);
  }

 private:
  [[nodiscard]] bool takes_part(int peer) const {
    return !collectives_.empty() || std::ranges::find(sends_, peer, &Send::peer) != sends_.end() ||
           std::ranges::find(receives_, peer, &Receive::peer) != receives_.end();
  }

  void shake_hands(Deadline& deadline) {
    if (host_.reach() != Reach::process) return;
    hellos_.clear();
    answers_.clear();
    for (const int peer : host_.members()) {
      if (peer == nccl_->world_rank() || !takes_part(peer)) continue;
      hellos_.push_back({peer, std::span(greetings_).first(1)});
      answers_.push_back({peer, std::span(greetings_).subspan(hellos_.size(), 1)});
    }
    deadline.renew();
    if (!hellos_.empty()) host_.wire().transfer(Lane::go_ahead, hellos_, answers_, deadline);
  }

  std::shared_ptr<Communicator> nccl_;
  Stream stream_;
  Group& host_;
  std::vector<NcclCollective> collectives_;  ///< With the next two, the group that is still to be queued.
  std::vector<Send> sends_;
  std::vector<Receive> receives_;
  Ticket started_ = 0, finished_ = 0;
  std::vector<std::byte> greetings_;
  std::vector<Send> hellos_;
  std::vector<Receive> answers_;
};

}  // namespace gradwire::detail
