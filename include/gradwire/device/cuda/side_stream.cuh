#pragma once

#include <cstddef>
#include <memory>
#include <type_traits>
#include <vector>

#include "gradwire/device/cuda/stream.cuh"

namespace gradwire::detail {

/// A second stream, on which a sync works while backward fills the caller's. See `Host::SideStream`.
class SideStream {
 public:
  GRADWIRE_COLD SideStream(const Stream& stream, std::size_t marks)
      : stream_(stream), main_(stream.handle()), junction_(stream) {
    const GpuScope scope(stream.gpu());
    constexpr int urgent = -100;  // CUDA clamps it. The exchange is what the step will wait for.
    cudaStream_t side = nullptr;
    check_cuda(cudaStreamCreateWithPriority(&side, cudaStreamNonBlocking, urgent), "create a stream");
    side_.reset(side);
    for (std::size_t i = 0; i < marks; ++i) marks_.emplace_back(stream);
  }

  SideStream(const SideStream&) = delete;
  SideStream& operator=(const SideStream&) = delete;

  ~SideStream() {
    try {
      if (stream_.diverted()) leave();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the caller's next call to CUDA finds it too
    }
  }

  void enter() {
    junction_.record(main_);
    junction_.hold_up(side_.get());
    stream_.divert(side_.get());
  }

  void mark(std::size_t number) { marks_[number].record(main_); }
  void await(std::size_t number) const { marks_[number].hold_up(side_.get()); }

  void leave() {
    stream_.divert(nullptr);
    junction_.record(side_.get());
    junction_.hold_up(main_);
  }

 private:
  struct Destroy {
    void operator()(cudaStream_t stream) const { cudaStreamDestroy(stream); }
  };

  Stream stream_;
  cudaStream_t main_;
  std::unique_ptr<std::remove_pointer_t<cudaStream_t>, Destroy> side_;
  Event junction_;
  std::vector<Event> marks_;
};

}  // namespace gradwire::detail
