#pragma once

#include <cstdint>

namespace gradwire::detail {

/// Within its scope, this thread's subnormal results become zero. Moments and residuals that decay while
/// their gradient is zero would otherwise end as subnormals and stay there, at about a hundred cycles an
/// operation.
class FlushToZero {
 public:
  FlushToZero() : saved_(control()) { set_control(saved_ | flush_bit); }
  FlushToZero(const FlushToZero&) = delete;
  FlushToZero& operator=(const FlushToZero&) = delete;
  ~FlushToZero() { set_control(saved_); }

 private:
#if defined(__x86_64__)
  static constexpr std::uint64_t flush_bit = 1U << 15U;
  static std::uint64_t control() { return __builtin_ia32_stmxcsr(); }
  static void set_control(std::uint64_t bits) { __builtin_ia32_ldmxcsr(static_cast<unsigned>(bits)); }
#elif defined(__aarch64__)
  static constexpr std::uint64_t flush_bit = 1U << 24U;
  static std::uint64_t control() {
    std::uint64_t bits = 0;
    __asm__ volatile("mrs %0, fpcr" : "=r"(bits));
    return bits;
  }
  static void set_control(std::uint64_t bits) { __asm__ volatile("msr fpcr, %0" : : "r"(bits) : "memory"); }
#else
  // Other processors keep their subnormals.
  static constexpr std::uint64_t flush_bit = 0;
  static std::uint64_t control() { return 0; }
  static void set_control(std::uint64_t /*bits*/) {}
#endif

  std::uint64_t saved_;
};

}  // namespace gradwire::detail
