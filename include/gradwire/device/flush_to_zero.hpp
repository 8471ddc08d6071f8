#pragma once

#include <cstdint>

namespace gradwire::detail {

/// This thread's register of floating-point modes.
struct FloatControl {
#if defined(__x86_64__)
  static constexpr std::uint64_t flush_bit = 1U << 15U;
  static std::uint64_t get() { return __builtin_ia32_stmxcsr(); }
  static void set(std::uint64_t bits) { __builtin_ia32_ldmxcsr(static_cast<unsigned>(bits)); }
#elif defined(__aarch64__)
  static constexpr std::uint64_t flush_bit = 1U << 24U;
  static std::uint64_t get() {
    std::uint64_t bits = 0;
    __asm__ volatile("mrs %0, fpcr" : "=r"(bits));
    return bits;
  }
  static void set(std::uint64_t bits) { __asm__ volatile("msr fpcr, %0" : : "r"(bits) : "memory"); }
#else
  // Other processors keep their subnormals.
  static constexpr std::uint64_t flush_bit = 0;
  static std::uint64_t get() { return 0; }
  static void set(std::uint64_t /*bits*/) {}
#endif
};

/// Within its scope, this thread's subnormal results become zero. Moments and residuals that decay while
/// their gradient is zero would otherwise end as subnormals and stay there, at about a hundred cycles an
/// operation.
class FlushToZero {
 public:
  FlushToZero() : saved_(FloatControl::get()) { FloatControl::set(saved_ | FloatControl::flush_bit); }
  FlushToZero(const FlushToZero&) = delete;
  FlushToZero& operator=(const FlushToZero&) = delete;
  ~FlushToZero() { FloatControl::set(saved_); }

 private:
  std::uint64_t saved_;
};

}  // namespace gradwire::detail
