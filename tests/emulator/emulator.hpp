#pragma once

// What the parts of the emulator share, and what tests may ask of it.

#include <cuda_runtime.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <mutex>

namespace emulator {

inline constexpr int gpus = 16;  ///< A program finds half as many, except in a `DryRun`.
inline constexpr unsigned block_threads = 128;

/// Ends the program, for a fault that a GPU would not survive either.
[[noreturn]] void crash(const char* reason);

/// Queues a task on a stream of the current GPU, whose thread runs it later.
cudaError_t enqueue(cudaStream_t stream, std::function<void()> task);

/// The same for a task that touches the GPU's memory and waits for nothing.
cudaError_t enqueue_with_access(cudaStream_t stream, std::function<void()> task);

/// The GPU's memory can be touched only while one of these lives, and one lives at a time. So host code that
/// reads a device pointer crashes, as it would with a GPU, unless a stream happens to be at work.
class Access {
 public:
  Access();
  Access(const Access&) = delete;
  Access& operator=(const Access&) = delete;
  ~Access();

 private:
  std::unique_lock<std::mutex> lock_;
};

/// Whether the bytes lie within one allocation of the current GPU.
bool on_current_gpu(const void* memory, std::size_t bytes);

// A scheduler, which is fibers.cpp or threads.cpp.

/// Calls `body` as each thread of one block.
void run_block(const std::function<void(unsigned)>& body);
/// Waits for the other threads of a warp, or of the whole block.
void meet_warp(unsigned warp);
void meet_block();

/// What the calling thread has asked for so far.
struct Counts {
  std::size_t allocations = 0;
  std::size_t launches = 0;  ///< Of kernels, copies and fills.
  std::size_t waits = 0;     ///< For a stream or a whole GPU.
  std::size_t bytes_to_host = 0;
  std::size_t groups = 0;  ///< Of NCCL, as are the next three.
  std::size_t collectives = 0;
  std::size_t sends_and_receives = 0;
  std::size_t aborts = 0;
};
Counts& counts();

/// A bit for each GPU on which the program has opened a context. As in CUDA, choosing a GPU does that, and so
/// does nearly any call of a thread, on its current one. That is GPU 0 until the thread chooses.
std::atomic<std::uint32_t>& contexts();
/// For the emulator's own calls: returns the thread's GPU, on which it opens a context.
int open_current_gpu();
/// Waits for all streams of a GPU.
void synchronize(int gpu);

/// While one lives, work is counted but only the smallest is done, and new memory costs nothing.
/// So real models can take steps on many GPUs, with a verdict and no other result.
class DryRun {
 public:
  DryRun() { active() = true; }
  DryRun(const DryRun&) = delete;
  DryRun& operator=(const DryRun&) = delete;
  ~DryRun() { active() = false; }

  static std::atomic<bool>& active();
  static bool skips(std::size_t bytes) { return active() && bytes > 4096; }
};

/// How many groups of NCCL have reached the streams of a GPU.
std::atomic<int>& groups_launched(int gpu);

/// The next NCCL group of the current GPU never runs, and its communicator reports a remote error.
void break_next_group();

}  // namespace emulator
