#pragma once

#include <atomic>
#include <memory>
#include <new>

#include "gradwire/core/inline.hpp"

namespace gradwire::detail {

/// For memory that MPI or NCCL may still use after a call was given up. It stays on a list for the rest of
/// the process, so that a leak checker does not report it.
template <class T>
GRADWIRE_COLD void never_free(std::unique_ptr<T> memory) noexcept {
  struct Entry {
    const T* memory;
    const Entry* earlier;
  };
  static std::atomic<const Entry*> last = nullptr;

  const T* const kept = memory.release();
  if (auto* const entry = new (std::nothrow) Entry{kept, nullptr}) entry->earlier = last.exchange(entry);
}

}  // namespace gradwire::detail
