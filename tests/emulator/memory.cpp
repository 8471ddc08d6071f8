// The GPUs' memory, pinned memory, and copies between them.

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>

#include <algorithm>
#include <map>
#include <vector>

#include "emulator.hpp"

namespace {

struct Allocation {
  std::size_t bytes;
  cudaPointerAttributes where;
};

/// All GPUs share one mapping, so that one call opens or closes it. Dry runs have another, which stays open.
struct Heap {
  static constexpr std::size_t arena_bytes = std::size_t{1} << 30U, dry_bytes = std::size_t{32} << 30U;

  std::mutex access;
  std::mutex mutex;
  std::map<const char*, Allocation> allocations;
  char* arena = static_cast<char*>(
      mmap(nullptr, arena_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  char* dry = nullptr;

  // Large pages make that call quick.
  Heap() { madvise(arena, arena_bytes, MADV_HUGEPAGE); }

  /// The first gap that is long enough. Allocations are aligned as CUDA's are, and never touch.
  [[nodiscard]] char* find_room(char* first, std::size_t length, std::size_t bytes) const {
    std::size_t free = 0;
    for (auto next = allocations.lower_bound(first); next != allocations.lower_bound(first + length);
         ++next) {
      if (first + free + bytes < next->first) break;
      free = (static_cast<std::size_t>(next->first - first) + next->second.bytes) / 256 * 256 + 256;
    }
    return bytes < length - free ? first + free : nullptr;
  }

  [[nodiscard]] char* find_dry_room(std::size_t bytes) {
    if (dry == nullptr)
      dry = static_cast<char*>(mmap(nullptr, dry_bytes, PROT_READ | PROT_WRITE,
                                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
    return find_room(dry, dry_bytes, bytes);
  }
};

Heap& heap() {
  static Heap& shared = *new Heap;  // Streams still run while statics are destroyed.
  return shared;
}

/// Crashes for bytes that start in an allocation and go past its end.
cudaPointerAttributes locate(const void* memory, std::size_t bytes) {
  const std::scoped_lock lock(heap().mutex);
  const auto* first = static_cast<const char*>(memory);
  auto found = heap().allocations.upper_bound(first);
  if (found == heap().allocations.begin()) return {cudaMemoryTypeUnregistered, -2};
  const auto& [start, allocation] = *--found;
  if (first >= start + allocation.bytes) return {cudaMemoryTypeUnregistered, -2};
  if (first + bytes > start + allocation.bytes)
    emulator::crash("a call reaches past the end of an allocation");
  return allocation.where;
}

/// As in CUDA, freeing waits for all streams of the GPU.
void forget(void* memory) {
  emulator::open_current_gpu();
  emulator::synchronize(locate(memory, 1).device);
  const std::scoped_lock lock(heap().mutex);
  const auto found = heap().allocations.find(static_cast<char*>(memory));
  if (found == heap().allocations.end()) emulator::crash("memory was freed that was not allocated");
  if (found->second.where.type == cudaMemoryTypeDevice && !emulator::DryRun::active())
    ASAN_POISON_MEMORY_REGION(memory, found->second.bytes);
  heap().allocations.erase(found);
}

void remember(void* memory, std::size_t bytes, cudaMemoryType type) {
  ++emulator::counts().allocations;
  heap().allocations[static_cast<char*>(memory)] = {bytes, {type, emulator::open_current_gpu()}};
}

}  // namespace

emulator::Access::Access() : lock_(heap().access) {
  mprotect(heap().arena, Heap::arena_bytes, PROT_READ | PROT_WRITE);
}
emulator::Access::~Access() { mprotect(heap().arena, Heap::arena_bytes, PROT_NONE); }

cudaError_t emulator::enqueue_with_access(cudaStream_t stream, std::function<void()> task) {
  return enqueue(stream, [task = std::move(task)] {
    const Access access;
    task();
  });
}

bool emulator::on_current_gpu(const void* memory, std::size_t bytes) {
  int current = 0;
  cudaGetDevice(&current);
  const cudaPointerAttributes where = locate(memory, bytes);
  return where.type == cudaMemoryTypeDevice && where.device == current;
}

/// New memory is full of NaNs, so that reading it before writing it shows.
cudaError_t cudaMalloc(void** memory, std::size_t bytes) {
  const emulator::Access access;
  const std::scoped_lock lock(heap().mutex);
  const bool dry = emulator::DryRun::active();
  char* room = dry ? heap().find_dry_room(bytes) : heap().find_room(heap().arena, Heap::arena_bytes, bytes);
  if (room == nullptr) return cudaErrorMemoryAllocation;
  if (!dry) {
    ASAN_POISON_MEMORY_REGION(room, bytes / 256 * 256 + 256);
    ASAN_UNPOISON_MEMORY_REGION(room, bytes);
    std::memset(room, 0xff, bytes);
  }
  remember(*memory = room, bytes, cudaMemoryTypeDevice);
  return cudaSuccess;
}

cudaError_t cudaMallocHost(void** memory, std::size_t bytes) {
  const std::scoped_lock lock(heap().mutex);
  remember(*memory = ::operator new(bytes), bytes, cudaMemoryTypeHost);
  return cudaSuccess;
}

cudaError_t cudaFree(void* memory) {
  forget(memory);
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* memory) {
  forget(memory);
  ::operator delete(memory);
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* memory) {
  emulator::open_current_gpu();
  *attributes = locate(memory, 1);
  return cudaSuccess;
}

/// With ordinary host memory on either side it waits for the stream, as CUDA is free to.
cudaError_t cudaMemcpyAsync(void* to, const void* from, std::size_t bytes, cudaMemcpyKind /*kind*/,
                            cudaStream_t stream) {
  const test::Uncounted uncounted;
  const auto *source = static_cast<const char*>(from), *target = static_cast<const char*>(to);
  if (source < target + bytes && target < source + bytes) emulator::crash("a copy overlaps itself");
  const cudaMemoryType source_type = locate(from, bytes).type, target_type = locate(to, bytes).type;
  if (target_type != cudaMemoryTypeDevice) emulator::counts().bytes_to_host += bytes;
  ++emulator::counts().launches;
  if (emulator::DryRun::skips(bytes)) bytes = 0;
  const cudaError_t result = emulator::enqueue_with_access(stream, [=] { std::memcpy(to, from, bytes); });
  const bool pageable =
      source_type == cudaMemoryTypeUnregistered || target_type == cudaMemoryTypeUnregistered;
  return pageable && result == cudaSuccess ? cudaStreamSynchronize(stream) : result;
}

cudaError_t cudaMemsetAsync(void* to, int value, std::size_t bytes, cudaStream_t stream) {
  const test::Uncounted uncounted;
  if (!emulator::on_current_gpu(to, bytes)) return cudaErrorInvalidValue;
  ++emulator::counts().launches;
  if (emulator::DryRun::skips(bytes)) bytes = 0;
  return emulator::enqueue_with_access(stream, [=] { std::memset(to, value, bytes); });
}
