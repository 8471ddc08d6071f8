#pragma once

#include <cstdint>
#include <string_view>

#include "gradwire/core/inline.hpp"

namespace gradwire {

/// The instruction sets that host loops are built for. `avx2` includes FMA and F16C.
enum class Isa : std::uint8_t { portable, avx2, neon };

#if defined(__x86_64__)
namespace detail {

/// No lambda, which nvcc's --expt-relaxed-constexpr would compile for the GPU too.
GRADWIRE_COLD inline bool runs_avx2() {
  // Not every compiler's __builtin_cpu_supports knows F16C, and <cpuid.h> defines unprefixed macros.
  std::uint32_t eax = 1, ecx = 0;
  __asm__("cpuid" : "+a"(eax), "+c"(ecx) : : "rbx", "rdx");
  constexpr std::uint32_t f16c = 1U << 29U;
  __builtin_cpu_init();
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && (ecx & f16c) != 0;
}

}  // namespace detail
#endif

/// The fastest instruction set that this processor runs.
inline Isa best_isa() {
#if defined(__x86_64__)
  static const bool has_avx2 = detail::runs_avx2();
  return has_avx2 ? Isa::avx2 : Isa::portable;
#elif defined(__aarch64__)
  return Isa::neon;
#else
  return Isa::portable;
#endif
}

constexpr std::string_view to_string(Isa isa) {
  if (isa == Isa::avx2) return "avx2";
  return isa == Isa::neon ? "neon" : "portable";
}

}  // namespace gradwire
