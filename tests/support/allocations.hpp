#pragma once

#include <atomic>
#include <cstddef>

namespace test {

/// How often this thread has called operator new. It counts in programs that link allocations.cpp.
inline thread_local std::size_t allocations = 0;
/// What those calls have asked for.
inline thread_local std::size_t allocated_bytes = 0;
inline std::atomic<std::size_t> allocations_of_all_threads = 0;

/// What is allocated within its scope is not gradwire's doing.
class Uncounted {
 public:
  Uncounted() = default;
  Uncounted(const Uncounted&) = delete;
  Uncounted& operator=(const Uncounted&) = delete;
  ~Uncounted() { allocations = before_; }

 private:
  std::size_t before_ = allocations;
};

}  // namespace test
