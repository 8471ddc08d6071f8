#pragma once

// A world that has nothing but a caller's NCCL communicator to start from.

#include <algorithm>
#include <cstring>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "gradwire/comm/transport/nccl/communicator.cuh"
#include "gradwire/comm/transport/never_free.hpp"
#include "gradwire/device/cuda.cuh"

namespace gradwire::detail {

/// Another communicator of the same ranks, which can be aborted without taking the caller's away.
GRADWIRE_COLD inline std::shared_ptr<Communicator> duplicate(ncclComm_t theirs, const Cuda& gpu,
                                                             const WaitPolicy& wait_policy) {
  if (theirs == nullptr) throw InvalidArgument("Nccl got a null communicator.");
  int rank = 0, size = 0, ordinal = 0;
  check_nccl(ncclCommUserRank(theirs, &rank), "describe the caller's communicator");
  check_nccl(ncclCommCount(theirs, &size), "describe the caller's communicator");
  check_nccl(ncclCommCuDevice(theirs, &ordinal), "describe the caller's communicator");
  if (ordinal != gpu.ordinal())
    throw InvalidArgument(
        text("Nccl got a communicator of GPU ", ordinal, " and a stream of GPU ", gpu.ordinal(), "."));

  const GpuScope scope(ordinal);
  ncclUniqueId id{};
  if (rank == 0) check_nccl(ncclGetUniqueId(&id), "make an id");
  auto room = std::make_unique<std::pair<Cuda, Buffer<std::byte>>>(gpu, gpu.allocate<std::byte>(sizeof id));
  const std::span<std::byte> shared = room->second.span();
  gpu.upload(std::as_bytes(std::span(&id, 1)), shared);
  try {
    Deadline deadline(wait_policy, rank, "Nccl");
    check_nccl(ncclBroadcast(shared.data(), shared.data(), sizeof id, ncclUint8, 0, theirs, gpu.stream()),
               "share an id");
    settle(theirs, rank, "share an id", deadline, nullptr);
    while (gpu.queue().busy()) deadline.wait_for(Deadline::gpu);
  } catch (...) {
    // Freeing would wait for the broadcast, which only the caller may abort.
    never_free(std::move(room));
    throw;
  }
  gpu.download(shared, std::as_writable_bytes(std::span(&id, 1)));

  return std::make_shared<Communicator>(gpu.queue(), id, all_ranks(static_cast<std::size_t>(size)), rank,
                                        wait_policy, nullptr);
}

/// Carries host memory over NCCL, and so waits for the stream. Each message starts with its channel and lane,
/// which NCCL does not keep apart.
class HostOverNcclWire final : public Wire {
 public:
  HostOverNcclWire(std::shared_ptr<Communicator> nccl, Stream stream, int id)
      : nccl_(std::move(nccl)), stream_(std::move(stream)), id_(id) {}

  void transfer(Lane lane, std::span<const Send> sends, std::span<const Receive> receives,
                Deadline& deadline) override {
    const Tag tag = id_ * lane_count + static_cast<int>(lane);
    const std::size_t outgoing = framed_bytes(sends), incoming = framed_bytes(receives);
    const Stream& stream = nccl_->stream_for_host(stream_, deadline.operation());
    const auto room = stream.scratch<std::byte>(outgoing + incoming);
    frames_.resize(std::max(frames_.size(), outgoing + incoming));
    sends_.clear();
    receives_.clear();

    std::size_t at = 0;
    for (const auto& [peer, bytes] : sends) {
      std::memcpy(&frames_[at], &tag, sizeof tag);
      std::memcpy(&frames_[at + sizeof tag], bytes.data(), bytes.size());
      sends_.push_back({peer, room.span().subspan(at, sizeof tag + bytes.size())});
      at += sends_.back().bytes.size();
    }
    for (const auto& [peer, bytes] : receives) {
      receives_.push_back({peer, room.span().subspan(at, sizeof tag + bytes.size())});
      at += receives_.back().bytes.size();
    }
    // A copy from or to ordinary host memory may wait for the stream, and would do so without a deadline.
    const auto copy = [&](std::span<const std::byte> from, std::byte* to) {
      for (deadline.renew(); stream.busy();) deadline.wait_for(Deadline::gpu);
      stream.copy(from, to);
      stream.wait();
    };
    copy(std::span(frames_).first(outgoing), room.span().data());
    nccl_->queue(stream, deadline, nullptr, SendsAndReceives{*nccl_, sends_, receives_});
    copy(room.span().subspan(outgoing), frames_.data());
    if (const std::exception_ptr failure = nccl_->failure()) std::rethrow_exception(failure);

    at = 0;
    for (const auto& [peer, bytes] : receives) {
      if (std::memcmp(&frames_[at], &tag, sizeof tag) != 0) {
        throw Mismatch(text("rank ", peer, " is in a call of another sync or world than this rank's ",
                            deadline.operation(), ".\nMake the same calls in the same order on every rank."));
      }
      std::memcpy(bytes.data(), &frames_[at + sizeof tag], bytes.size());
      at += sizeof tag + bytes.size();
    }
  }

  void fail(const std::string& cause) override {
    if (!cause.empty()) nccl_->fail(cause);
  }

 private:
  using Tag = std::int32_t;

  template <class Message>
  static std::size_t framed_bytes(std::span<const Message> messages) {
    std::size_t total = 0;
    for (const Message& message : messages) total += sizeof(Tag) + message.bytes.size();
    return total;
  }

  std::shared_ptr<Communicator> nccl_;
  Stream stream_;
  int id_;
  std::vector<std::byte> frames_;
  std::vector<Send> sends_;
  std::vector<Receive> receives_;
};

/// It knows nothing of hosts, so each rank counts as one.
class HostOverNcclLink final : public Link {
 public:
  HostOverNcclLink(std::shared_ptr<Communicator> nccl, Cuda gpu)
      : nccl_(std::move(nccl)), gpu_(std::move(gpu)) {}

  [[nodiscard]] int rank() const override { return nccl_->world_rank(); }
  [[nodiscard]] int size() const override { return static_cast<int>(nccl_->members().size()); }
  [[nodiscard]] int host_of(int rank) const override { return rank; }

  std::unique_ptr<Wire> open(int id, std::span<const int> /*members*/, Deadline& /*deadline*/) override {
    return std::make_unique<HostOverNcclWire>(nccl_, gpu_.queue(), id);
  }

  void require_overlap() const override {}

  [[nodiscard]] bool takes_threads() const override { return false; }
  void require_threads(std::string_view for_what) const override {
    throw InvalidArgument(
        text(for_what,
             " cannot run its threads on an Nccl that was made from a communicator, whose channels "
             "share one order of calls. Make the Nccl from a host backend or a launcher."));
  }

 private:
  std::shared_ptr<Communicator> nccl_;
  Cuda gpu_;
};

}  // namespace gradwire::detail
