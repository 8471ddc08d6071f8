#pragma once

#include <memory>
#include <span>
#include <string>
#include <utility>

#include "gradwire/comm/cuda/accelerator.cuh"
#include "gradwire/comm/transport/nccl/route.cuh"

namespace gradwire::detail {

/// A transfer returns once it is on the stream. NCCL has no tags, so channels and lanes share one order,
/// which is the same on all ranks because they meet on the host before each operation.
class NcclWire final : public Wire {
 public:
  explicit NcclWire(NcclPort port) : port_(std::move(port)) {}

  void transfer(Lane /*lane*/, std::span<const Send> sends, std::span<const Receive> receives,
                Deadline& deadline) override {
    port_.exchange(sends, receives, deadline);
  }

  /// The host never waits for a transfer, so to it the other GPUs are as near as memory.
  [[nodiscard]] Reach reach() const override { return Reach::memory; }

  void heed_failure(const Deadline& deadline) override { port_.host_wire().heed_failure(deadline); }

  void fail(const std::string& cause) override {
    if (!cause.empty()) port_.nccl().fail(cause);
  }

 private:
  NcclPort port_;
};

class NcclAccelerator final : public CudaAccelerator {
 public:
  NcclAccelerator(const Cuda& gpu, std::shared_ptr<Communicator> nccl)
      : CudaAccelerator(gpu), nccl_(std::move(nccl)) {}

  [[nodiscard]] std::exception_ptr failure() const override {
    const std::exception_ptr aborted = nccl_->failure();
    return aborted ? aborted : CudaAccelerator::failure();
  }
  [[nodiscard]] std::unique_ptr<Wire> wire_beside(Collectives& host) const override {
    return std::make_unique<NcclWire>(NcclPort(nccl_, gpu().queue(), host.group()));
  }
  [[nodiscard]] std::unique_ptr<Route> route_beside(Collectives& host) const override {
    return std::make_unique<NcclRoute>(NcclPort(nccl_, gpu().queue(), host.group()));
  }
  [[nodiscard]] std::unique_ptr<Accelerator> another_on(const Cuda& gpu) const override {
    return std::make_unique<NcclAccelerator>(gpu, nccl_);
  }

  void reserve() override { nccl_->reserve(); }
  void release() override { nccl_->release(); }

 private:
  std::shared_ptr<Communicator> nccl_;
};

}  // namespace gradwire::detail
