#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "gradwire/comm/group.hpp"
#include "gradwire/comm/transport/nccl/communicator.cuh"

namespace gradwire::detail {

/// One channel's way to a communicator.
///
/// Within a process, a call such as cudaMalloc may wait for a kernel of NCCL on any GPU, and keep other
/// threads from launching the kernels that this one waits for. So ranks that are threads shake hands before
/// and after each launch, and none makes such a call while only some have launched.
class NcclPort {
 public:
  NcclPort(std::shared_ptr<Communicator> nccl, Stream stream, Group& host)
      : nccl_(std::move(nccl)), stream_(std::move(stream)), host_(host), greetings_(nccl_->members().size()) {
    sends_.reserve(greetings_.size());
    receives_.reserve(greetings_.size());
  }

  [[nodiscard]] Communicator& nccl() const { return *nccl_; }
  [[nodiscard]] Wire& host_wire() const { return host_.wire(); }

  void collective(Deadline& deadline, NcclCalls calls) {
    queue([](int /*peer*/) { return true; }, deadline, calls);
  }

  void exchange(std::span<const Send> sends, std::span<const Receive> receives, Deadline& deadline) {
    const auto takes_part = [&](int peer) {
      return std::ranges::find(sends, peer, &Send::peer) != sends.end() ||
             std::ranges::find(receives, peer, &Receive::peer) != receives.end();
    };
    queue(takes_part, deadline, SendsAndReceives{*nccl_, sends, receives});
  }

 private:
  void queue(FunctionRef<bool(int)> takes_part, Deadline& deadline, NcclCalls calls) {
    nccl_->require_free(stream_, deadline.operation());
    shake_hands(takes_part, deadline);
    nccl_->queue(stream_, deadline, &host_wire(), calls);
    shake_hands(takes_part, deadline);
  }

  void shake_hands(FunctionRef<bool(int)> takes_part, Deadline& deadline) {
    if (host_wire().reach() != Reach::process) return;
    sends_.clear();
    receives_.clear();
    for (const int peer : host_.members()) {
      if (peer == nccl_->world_rank() || !takes_part(peer)) continue;
      sends_.push_back({peer, std::span(greetings_).first(1)});
      receives_.push_back({peer, std::span(greetings_).subspan(sends_.size(), 1)});
    }
    deadline.renew();
    if (!sends_.empty()) host_wire().transfer(Lane::go_ahead, sends_, receives_, deadline);
  }

  std::shared_ptr<Communicator> nccl_;
  Stream stream_;
  Group& host_;
  std::vector<std::byte> greetings_;
  std::vector<Send> sends_;
  std::vector<Receive> receives_;
};

}  // namespace gradwire::detail
