#pragma once

#include <memory>
#include <span>
#include <string>
#include <utility>

#include "gradwire/comm/cuda/accelerator.cuh"
#include "gradwire/comm/nccl/route.cuh"

namespace gradwire::detail {

/// A transfer returns once it is on the stream. NCCL has no tags, so channels and lanes share one order,
/// which is the same on all ranks because they meet on the host before each operation.
class NcclWire final : public Wire {
 public:
  NcclWire(std::shared_ptr<Communicator> nccl, Wire& host) : nccl_(std::move(nccl)), host_(host) {}

  void transfer(Lane /*lane*/, std::span<const Send> sends, std::span<const Receive> receives,
                Deadline& deadline) override {
    exchange(*nccl_, sends, receives, deadline, this);
  }

  void heed_failure(const Deadline& deadline) override { host_.heed_failure(deadline); }

  void fail(const std::string& cause) override {
    if (!cause.empty()) nccl_->fail(cause);
  }

 private:
  std::shared_ptr<Communicator> nccl_;
  Wire& host_;
};

class NcclAccelerator final : public CudaAccelerator {
 public:
  NcclAccelerator(const Cuda& gpu, std::shared_ptr<Communicator> nccl)
      : CudaAccelerator(gpu), nccl_(std::move(nccl)) {}

  [[nodiscard]] std::exception_ptr failure() const override {
    const std::exception_ptr aborted = nccl_->failure();
    return aborted ? aborted : CudaAccelerator::failure();
  }
  [[nodiscard]] std::unique_ptr<Wire> wire_beside(Group& host) const override {
    return std::make_unique<NcclWire>(nccl_, host.wire());
  }
  [[nodiscard]] std::unique_ptr<Route> route_beside(const Route& /*host*/) const override {
    return std::make_unique<NcclRoute>(nccl_);
  }
  [[nodiscard]] std::unique_ptr<Accelerator> another() const override {
    return std::make_unique<NcclAccelerator>(gpu(), nccl_);
  }

 private:
  std::shared_ptr<Communicator> nccl_;
};

}  // namespace gradwire::detail
