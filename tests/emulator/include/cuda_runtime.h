#pragma once

// The part of the CUDA runtime that gradwire uses, on the CPU. docs/testing.md says what it can show.

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>

#include "support/allocations.hpp"

#define GRADWIRE_EMULATED 1
#define CUDART_VERSION 13000

#define __global__
#define __device__
#define __grid_constant__ &  // Threads share the arguments.
#define __launch_bounds__(threads)
#define __shared__ static  // One block runs at a time.

struct dim3 {
  unsigned x;
  dim3(unsigned length = 1) : x(length) {}
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

enum cudaError_t {
  cudaSuccess,
  cudaErrorInvalidValue,
  cudaErrorMemoryAllocation,
  cudaErrorInvalidDevice,
  cudaErrorInvalidResourceHandle,
  cudaErrorInsufficientDriver,
  cudaErrorNotReady
};
enum cudaDeviceAttr {
  cudaDevAttrMultiProcessorCount,
  cudaDevAttrComputeCapabilityMajor,
  cudaDevAttrComputeCapabilityMinor
};
enum cudaMemcpyKind { cudaMemcpyDefault };
enum cudaMemoryType {
  cudaMemoryTypeUnregistered,
  cudaMemoryTypeHost,
  cudaMemoryTypeDevice,
  cudaMemoryTypeManaged
};
enum cudaStreamCaptureMode { cudaStreamCaptureModeRelaxed };
inline constexpr unsigned cudaEventDefault = 0, cudaEventDisableTiming = 2, cudaStreamNonBlocking = 1;

using cudaStream_t = struct CUstream_st*;
#define cudaStreamPerThread (reinterpret_cast<cudaStream_t>(2))
using cudaEvent_t = struct CUevent_st*;

struct cudaPointerAttributes {
  cudaMemoryType type;
  int device;
};
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

const char* cudaGetErrorName(cudaError_t error);
const char* cudaGetErrorString(cudaError_t error);
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaSuccess; }

cudaError_t cudaGetDeviceCount(int* count);
cudaError_t cudaGetDevice(int* gpu);
cudaError_t cudaSetDevice(int gpu);
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int gpu);
cudaError_t cudaDeviceSynchronize();

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags);
inline cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int /*priority*/) {
  return cudaStreamCreateWithFlags(stream, flags);
}
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags);
cudaError_t cudaStreamDestroy(cudaStream_t stream);
cudaError_t cudaStreamQuery(cudaStream_t stream);
cudaError_t cudaStreamSynchronize(cudaStream_t stream);
cudaError_t cudaLaunchHostFunc(cudaStream_t stream, void (*function)(void*), void* argument);

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags);
cudaError_t cudaEventDestroy(cudaEvent_t event);
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream);
cudaError_t cudaEventQuery(cudaEvent_t event);
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end);

cudaError_t cudaMalloc(void** memory, std::size_t bytes);
cudaError_t cudaMallocHost(void** memory, std::size_t bytes);
cudaError_t cudaFree(void* memory);
cudaError_t cudaFreeHost(void* memory);
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* memory);
cudaError_t cudaMemcpyAsync(void* to, const void* from, std::size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream);
cudaError_t cudaMemsetAsync(void* to, int value, std::size_t bytes, cudaStream_t stream);

namespace emulator {

cudaError_t launch(const cudaLaunchConfig_t& config, std::function<void()> kernel);
std::uint64_t shuffle(std::uint64_t own, unsigned from_lane);

template <class T>
T shuffle_as(T own, unsigned from_lane) {
  std::uint64_t bits = 0;
  std::memcpy(&bits, &own, sizeof own);
  bits = shuffle(bits, from_lane);
  std::memcpy(&own, &bits, sizeof own);
  return own;
}

}  // namespace emulator

template <class Parameter, class Kernel>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*entry)(Parameter),
                               const Kernel& kernel) {
  static_assert(sizeof kernel <= 32764);
  const test::Uncounted uncounted;
  return emulator::launch(*config, [=] { entry(kernel); });
}

inline thread_local dim3 threadIdx, blockIdx, gridDim;

void __syncthreads();

template <class T>
T __shfl_xor_sync(unsigned /*all_lanes*/, T own, int bits) {
  return emulator::shuffle_as(own, threadIdx.x % 32 ^ static_cast<unsigned>(bits));
}
template <class T>
T __shfl_up_sync(unsigned /*all_lanes*/, T own, unsigned distance) {
  const unsigned lane = threadIdx.x % 32;
  return emulator::shuffle_as(own, lane >= distance ? lane - distance : lane);
}

inline int __popc(unsigned bits) { return std::popcount(bits); }
inline void __stwb(uint4* to, uint4 word) { *to = word; }
inline unsigned atomicAdd(unsigned* to, unsigned term) {
  return __atomic_fetch_add(to, term, __ATOMIC_RELAXED);
}
