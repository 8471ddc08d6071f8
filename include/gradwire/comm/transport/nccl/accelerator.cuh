#pragma once

#include <memory>
#include <utility>

#include "gradwire/comm/cuda/accelerator.cuh"
#include "gradwire/comm/transport/nccl/route.cuh"

namespace gradwire::detail {

class NcclAccelerator final : public CudaAccelerator {
 public:
  NcclAccelerator(const Cuda& gpu, std::shared_ptr<Communicator> nccl)
      : CudaAccelerator(gpu), nccl_(std::move(nccl)) {}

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

  void reserve() override { nccl_->reserve(gpu().queue()); }
  void release() override { nccl_->release(); }

 private:
  std::shared_ptr<Communicator> nccl_;
};

}  // namespace gradwire::detail
