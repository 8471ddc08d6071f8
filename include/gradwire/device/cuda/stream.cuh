#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <span>
#include <string_view>
#include <type_traits>

#include "gradwire/core/buffer.hpp"
#include "gradwire/device/cuda/arena.cuh"
#include "gradwire/device/cuda/bytes.cuh"
#include "gradwire/device/cuda/launch_queue.cuh"

namespace gradwire::detail {

/// The caller's stream, the GPU that it belongs to, and temporary memory. A sync's copies of it share that
/// memory and their lanes, and can be diverted together. Any other copy has its own.
class Stream {
 public:
  GRADWIRE_COLD explicit Stream(cudaStream_t stream) : stream_(stream) {
    int count = 0;
    if (const cudaError_t result = cudaGetDeviceCount(&count); result != cudaSuccess)
      throw Error(text("there is no GPU to use, or no driver for it: ", describe(result)));
    check_cuda(cudaGetDevice(&gpu_), "name the current GPU");
    processors_ = static_cast<std::size_t>(attribute(cudaDevAttrMultiProcessorCount));
  }

  /// For work of any kind, which comes after all that was queued here.
  [[nodiscard]] cudaStream_t handle() const {
    flush();
    return target();
  }
  [[nodiscard]] int gpu() const { return gpu_; }
  bool operator==(const Stream& other) const { return stream_ == other.stream_ && gpu_ == other.gpu_; }

  GRADWIRE_COLD [[nodiscard]] Stream for_one_sync() const {
    Stream copy = *this;
    copy.shared_ = std::make_shared<Workspace>();
    return copy;
  }
  /// Of a sync's. Null ends the detour.
  void divert(cudaStream_t to) const { shared_->detour = to; }
  [[nodiscard]] bool diverted() const { return shared_ && shared_->detour != nullptr; }

  [[nodiscard]] int attribute(cudaDeviceAttr which) const {
    int value = 0;
    check_cuda(cudaDeviceGetAttribute(&value, which, gpu_), "describe the GPU");
    return value;
  }

  /// A block for each tile, up to so many per multiprocessor. Kernels loop over what is left.
  [[nodiscard]] unsigned blocks_for(std::size_t tiles, std::size_t per_processor = 64) const {
    return static_cast<unsigned>(std::min(tiles, per_processor * processors_));
  }

  template <Kernel K>
  void launch(unsigned blocks, const K& kernel) const {
    if (blocks == 0) return;
    if (in_lane()) return workspace().launches.add(blocks, kernel);
    const GpuScope scope(gpu_);
    launch_on(handle(), blocks, kernel);
  }

  /// See `Host::side_by_side`.
  void side_by_side(std::size_t count, FunctionRef<void(std::size_t)> work) const {
    if (count == 1) return work(0);
    run_lanes(count, false, work);
    if (!in_lane()) flush();
  }

  /// One lane, whose kernels are held back until `flush`, or until something is queued outside such a lane.
  void in_open_lane(FunctionRef<void()> work) const {
    run_lanes(1, true, [&](std::size_t /*only*/) { work(); });
  }

  void flush() const {
    if (workspace().launches.empty()) return;
    const GpuScope scope(gpu_);
    workspace().launches.flush(target());
    workspace().arena.release_held();
  }

  /// After an error: forgets the kernels that are held back.
  void discard() const { workspace().launches.clear(); }

  /// Within the GPU's memory. The two do not overlap.
  void copy_within(std::span<const std::byte> from, std::byte* to) const {
    in_lane() ? launch(blocks_for_bytes(from.size()), CopyKernel{from.data(), to, from.size()})
              : copy(from, to);
  }

  /// Between any two kinds of memory. The two do not overlap.
  void copy(std::span<const std::byte> from, std::byte* to) const {
    if (from.empty()) return;
    const GpuScope scope(gpu_);
    check_cuda(cudaMemcpyAsync(to, from.data(), from.size(), cudaMemcpyDefault, handle()), "copy memory");
  }

  void fill(std::span<std::byte> bytes, std::byte value) const {
    if (bytes.empty()) return;
    if (in_lane())
      return launch(blocks_for_bytes(bytes.size()), FillKernel{bytes.data(), bytes.size(), value});
    const GpuScope scope(gpu_);
    check_cuda(cudaMemsetAsync(bytes.data(), static_cast<int>(value), bytes.size(), handle()), "fill memory");
  }

  [[nodiscard]] bool busy() const {
    const GpuScope scope(gpu_);
    return not_ready(cudaStreamQuery(handle()));
  }

  void wait() const {
    const GpuScope scope(gpu_);
    check_cuda(cudaStreamSynchronize(handle()), "run what was queued");
  }

  // Memory is not freed in stream order, since a caller may destroy the stream first.

  template <Element T>
  [[nodiscard]] Buffer<T> allocate(std::size_t count) const {
    return {obtain(count, sizeof(T), "the GPU", cudaMalloc, cudaFree), count};
  }

  /// Host memory that the GPU reads and writes by itself.
  template <Element T>
  [[nodiscard]] Buffer<T> allocate_pinned(std::size_t count) const {
    return {obtain(count, sizeof(T), "pinned host memory", cudaMallocHost, cudaFreeHost), count};
  }

  template <Element T>
  [[nodiscard]] Lease<T> scratch(std::size_t count) const {
    if (workspace().launches.empty()) workspace().arena.release_held();
    return workspace().arena.lease<T>(count,
                                      [this](std::size_t bytes) { return allocate<std::byte>(bytes); });
  }

  /// The place for a library's handle, which has scratch memory of its own.
  [[nodiscard]] std::shared_ptr<void>& library_handle() const { return workspace().library_handle; }

 private:
  struct Workspace {
    Workspace() = default;
    /// A copy starts empty.
    Workspace(const Workspace& /*other*/) {}
    // NOLINTNEXTLINE(cert-oop54-cpp,bugprone-unhandled-self-assignment): it reads nothing
    Workspace& operator=(const Workspace& /*other*/) {
      arena = {};  // The other may be of another GPU.
      library_handle = nullptr;
      return *this;
    }
    ~Workspace() = default;

    cudaStream_t detour = nullptr;
    LaunchQueue launches;
    ScratchArena arena;
    std::shared_ptr<void> library_handle;
  };

  /// Lanes run at once, so each needs temporary memory of its own. Past this much, they are launched in
  /// parts.
  static constexpr std::size_t most_held_bytes = 256 << 20;

  [[nodiscard]] Workspace& workspace() const { return shared_ ? *shared_ : own_; }
  [[nodiscard]] cudaStream_t target() const { return diverted() ? shared_->detour : stream_; }
  [[nodiscard]] bool in_lane() const { return workspace().launches.in_lane(); }
  [[nodiscard]] unsigned blocks_for_bytes(std::size_t bytes) const {
    return blocks_for(ceil_div(bytes, 4 * sizeof(uint4) * block_threads));
  }

  void run_lanes(std::size_t count, bool independent, FunctionRef<void(std::size_t)> work) const {
    LaunchQueue& launches = workspace().launches;
    ScratchArena& arena = workspace().arena;
    const std::size_t top = arena.top();
    launches.fork(independent);
    try {
      for (std::size_t lane = 0; lane < count; ++lane) {
        if (arena.held_bytes() > most_held_bytes) flush();
        launches.empty() ? arena.release_held() : arena.skip_held();
        launches.next_lane();
        work(lane);
        arena.restore(top);
      }
    } catch (...) {
      arena.restore(top);
      launches.join();
      discard();
      throw;
    }
    launches.join();
  }

  GRADWIRE_COLD std::shared_ptr<std::byte> obtain(std::size_t count, std::size_t element_size,
                                                  std::string_view where,
                                                  cudaError_t (*get)(void**, std::size_t),
                                                  cudaError_t (*free)(void*)) const {
    const std::size_t bytes = checked_bytes(count, element_size);
    if (bytes == 0) return nullptr;
    const GpuScope scope(gpu_);
    void* memory = nullptr;
    check_cuda(get(&memory, bytes), text("allocate ", bytes, " bytes of ", where));
    return {static_cast<std::byte*>(memory), free};
  }

  cudaStream_t stream_;
  std::shared_ptr<Workspace> shared_;
  mutable Workspace own_;
  int gpu_ = 0;
  std::size_t processors_ = 1;
};

/// A point in a stream.
class Event {
 public:
  GRADWIRE_COLD explicit Event(Stream stream, unsigned flags = cudaEventDisableTiming)
      : stream_(std::move(stream)) {
    const GpuScope scope(stream_.gpu());
    cudaEvent_t event = nullptr;
    check_cuda(cudaEventCreateWithFlags(&event, flags), "create an event");
    event_.reset(event);
  }

  void record() { record(stream_.handle()); }

  /// On another stream of the same GPU.
  void record(cudaStream_t stream) {
    const GpuScope scope(stream_.gpu());
    check_cuda(cudaEventRecord(event_.get(), stream), "record an event");
  }

  /// What is queued on `stream` from now on waits for the point last recorded.
  void hold_up(cudaStream_t stream) const {
    const GpuScope scope(stream_.gpu());
    check_cuda(cudaStreamWaitEvent(stream, event_.get(), 0), "order two streams");
  }

  [[nodiscard]] bool pending() const { return not_ready(cudaEventQuery(event_.get())); }

  /// Both have passed, and were made with timing.
  [[nodiscard]] double seconds_since(const Event& earlier) const {
    float milliseconds = 0;
    check_cuda(cudaEventElapsedTime(&milliseconds, earlier.event_.get(), event_.get()), "read a time");
    return double{milliseconds} / 1e3;
  }

 private:
  struct Destroy {
    void operator()(cudaEvent_t event) const { cudaEventDestroy(event); }
  };

  Stream stream_;
  std::unique_ptr<std::remove_pointer_t<cudaEvent_t>, Destroy> event_;
};

}  // namespace gradwire::detail
