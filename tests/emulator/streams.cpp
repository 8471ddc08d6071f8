// GPUs, streams and events. Each stream is a thread, so work really runs behind the host's back.

#include <algorithm>
#include <array>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <deque>
#include <iostream>
#include <memory>
#include <thread>
#include <vector>

#include "emulator.hpp"

namespace {

thread_local int current_gpu = 0;

}  // namespace

struct CUstream_st {
  explicit CUstream_st(int owner) : gpu(owner), worker([this] { work(); }) {}
  ~CUstream_st() {
    push(nullptr);
    worker.join();
  }

  void push(std::function<void()> task) {
    const std::scoped_lock lock(mutex);
    tasks.push_back(std::move(task));
    ++queued;
    changed.notify_all();
  }

  void wait() {
    std::unique_lock lock(mutex);
    changed.wait(lock, [&, target = queued] { return done >= target; });
  }

  void work() {
    current_gpu = gpu;
    for (std::unique_lock lock(mutex);; ++done, changed.notify_all()) {
      changed.wait(lock, [&] { return !tasks.empty(); });
      const std::function<void()> task = std::move(tasks.front());
      tasks.pop_front();
      if (!task) return;
      lock.unlock();
      task();
      lock.lock();
    }
  }

  int gpu;
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<std::function<void()>> tasks;
  std::size_t queued = 0, done = 0;
  std::thread worker;
};

struct CUevent_st {
  struct Point {
    std::atomic<bool> reached = true;
    std::chrono::steady_clock::time_point time;
  };

  bool timed;
  std::shared_ptr<Point> point = std::make_shared<Point>();
};

namespace {

struct Streams {
  std::mutex mutex;
  std::vector<std::shared_ptr<CUstream_st>> all;  // The first ones are the default streams.

  Streams() {
    for (int gpu = 0; gpu < emulator::gpus; ++gpu) all.push_back(std::make_shared<CUstream_st>(gpu));
  }
};

Streams& streams() {
  static Streams shared;
  return shared;
}

/// Null for a stream that was destroyed, or that belongs to another GPU.
std::shared_ptr<CUstream_st> find(cudaStream_t stream) {
  emulator::open_current_gpu();
  const std::scoped_lock lock(streams().mutex);
  for (const auto& known : streams().all) {
    if (known->gpu == current_gpu && (stream == nullptr || stream == known.get())) return known;
  }
  return nullptr;
}

}  // namespace

void emulator::crash(const char* reason) {
  std::cerr << "emulated GPU: " << reason << '\n';
  std::abort();
}

emulator::Counts& emulator::counts() {
  static thread_local Counts own;
  return own;
}

std::atomic<std::uint32_t>& emulator::contexts() {
  static std::atomic<std::uint32_t> opened = 0;
  return opened;
}

int emulator::open_current_gpu() {
  contexts() |= 1U << static_cast<unsigned>(current_gpu);
  return current_gpu;
}

std::atomic<bool>& emulator::DryRun::active() {
  static std::atomic<bool> any = false;
  return any;
}

void emulator::synchronize(int gpu) {
  ++counts().waits;
  std::unique_lock lock(streams().mutex);
  const auto all = streams().all;
  lock.unlock();
  for (const auto& stream : all) {
    if (stream->gpu == gpu) stream->wait();
  }
}

cudaError_t emulator::enqueue(cudaStream_t stream, std::function<void()> task) {
  const auto known = find(stream);
  if (!known) return cudaErrorInvalidResourceHandle;
  known->push(std::move(task));
  return cudaSuccess;
}

const char* cudaGetErrorName(cudaError_t error) {
  constexpr std::array names{"cudaSuccess",
                             "cudaErrorInvalidValue",
                             "cudaErrorMemoryAllocation",
                             "cudaErrorInvalidDevice",
                             "cudaErrorInvalidResourceHandle",
                             "cudaErrorInsufficientDriver",
                             "cudaErrorNotReady"};
  return names.at(error);
}
const char* cudaGetErrorString(cudaError_t /*error*/) { return "an error of the emulator"; }

/// As with a GPU, an empty CUDA_VISIBLE_DEVICES hides them all.
cudaError_t cudaGetDeviceCount(int* count) {
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");  // NOLINT(concurrency-mt-unsafe)
  if (visible != nullptr && *visible == '\0') return cudaErrorInsufficientDriver;
  *count = emulator::DryRun::active() ? emulator::gpus : emulator::gpus / 2;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* gpu) {
  *gpu = current_gpu;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int gpu) {
  if (gpu < 0 || gpu >= emulator::gpus) return cudaErrorInvalidDevice;
  current_gpu = gpu;
  emulator::open_current_gpu();
  return cudaSuccess;
}

/// One multiprocessor keeps grids small, so that short arrays already take several turns of a kernel's loop.
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int /*gpu*/) {
  *value = which == cudaDevAttrMultiProcessorCount ? 1 : 0;
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  emulator::synchronize(emulator::open_current_gpu());
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned /*flags*/) {
  const std::scoped_lock lock(streams().mutex);
  *stream = streams().all.emplace_back(std::make_shared<CUstream_st>(emulator::open_current_gpu())).get();
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  stream->wait();
  const std::scoped_lock lock(streams().mutex);
  std::erase_if(streams().all, [&](const auto& known) { return known.get() == stream; });
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  const auto known = find(stream);
  if (!known) return cudaErrorInvalidResourceHandle;
  const std::scoped_lock lock(known->mutex);
  return known->done == known->queued ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  const auto known = find(stream);
  if (!known) return cudaErrorInvalidResourceHandle;
  ++emulator::counts().waits;
  known->wait();
  return cudaSuccess;
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, void (*function)(void*), void* argument) {
  return emulator::enqueue(stream, [=] { function(argument); });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  emulator::open_current_gpu();
  ++emulator::counts().allocations;
  *event = new CUevent_st{flags != cudaEventDisableTiming};
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  const test::Uncounted uncounted;
  event->point = std::make_shared<CUevent_st::Point>();
  event->point->reached = false;
  return emulator::enqueue(stream, [point = event->point] {
    point->time = std::chrono::steady_clock::now();
    point->reached = true;
    point->reached.notify_all();
  });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  const test::Uncounted uncounted;
  return emulator::enqueue(stream, [point = event->point] { point->reached.wait(false); });
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  emulator::open_current_gpu();
  return event->point->reached ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  if (!start->timed || !end->timed) return cudaErrorInvalidResourceHandle;
  if (cudaEventQuery(start) != cudaSuccess || cudaEventQuery(end) != cudaSuccess) return cudaErrorNotReady;
  *milliseconds = std::chrono::duration<float, std::milli>(end->point->time - start->point->time).count();
  return cudaSuccess;
}
