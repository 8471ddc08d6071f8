#pragma once

#include <memory>
#include <span>
#include <utility>

#include "gradwire/comm/channel.hpp"
#include "gradwire/comm/cuda/accelerator.cuh"
#include "gradwire/comm/transport/nccl/route.cuh"

namespace gradwire::detail {

class NcclAccelerator final : public CudaAccelerator {
 public:
  NcclAccelerator(const Cuda& gpu, std::shared_ptr<Communicator> nccl)
      : CudaAccelerator(gpu), nccl_(std::move(nccl)) {}

  /// With a new communicator of the ranks of `channel`, who all call this together.
  GRADWIRE_COLD static std::unique_ptr<Accelerator> start(const Cuda& gpu, Channel& channel,
                                                          const Communicator* beside = nullptr) {
    std::shared_ptr<Communicator> nccl;
    channel.run("Nccl", [&] {
      const GpuScope scope(gpu.ordinal());
      ncclUniqueId id{};
      if (channel.rank() == 0) check_nccl(ncclGetUniqueId(&id), "make an id");
      channel.host().broadcast(std::as_writable_bytes(std::span(&id, 1)), 0);
      nccl = std::make_shared<Communicator>(gpu.queue(), id, channel.group().members(), channel.link().rank(),
                                            channel.wait_policy(), &channel.host().group().wire(), beside);
    });
    return std::make_unique<NcclAccelerator>(gpu, std::move(nccl));
  }

  [[nodiscard]] std::exception_ptr failure() const override {
    const std::exception_ptr aborted = nccl_->failure();
    return aborted ? aborted : CudaAccelerator::failure();
  }
  [[nodiscard]] std::unique_ptr<Wire> wire_beside(Collectives& host) const override {
    return std::make_unique<NcclWire>(nccl_, gpu().queue(), host.group());
  }
  [[nodiscard]] std::unique_ptr<Route> route_beside(Collectives& /*host*/) const override {
    return std::make_unique<NcclRoute>();
  }
  [[nodiscard]] std::unique_ptr<Accelerator> another_on(const Cuda& gpu) const override {
    return std::make_unique<NcclAccelerator>(gpu, nccl_);
  }
  [[nodiscard]] std::unique_ptr<Accelerator> another_among(Channel& channel) const override {
    return start(gpu(), channel, nccl_.get());
  }

  [[nodiscard]] bool is_exclusive() const override { return true; }
  void reserve() override { nccl_->reserve(gpu().queue()); }
  void release() override { nccl_->release(); }

 private:
  std::shared_ptr<Communicator> nccl_;
};

}  // namespace gradwire::detail
