#pragma once

// All that differs between instruction sets: the few operations that vector types have no operator for, and
// the entry point that compiles a kernel for each set.

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "gradwire/core/inline.hpp"
#include "gradwire/device/isa.hpp"

#if defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace gradwire::detail {

template <class T, std::size_t Lanes>
struct VectorOf {
  // NOLINTNEXTLINE(modernize-use-using): GCC drops the attribute from an alias
  typedef T type __attribute__((vector_size(sizeof(T) * Lanes)));
};
template <class T, std::size_t Lanes>
using Vector = typename VectorOf<T, Lanes>::type;

template <class S>
concept InstructionSet = requires {
  { S::bytes } -> std::convertible_to<std::size_t>;
  { S::converts_halves } -> std::convertible_to<bool>;
};

// Vectors cross these functions by reference. By value, a call that is not inlined, as at -O0, would put
// them in registers on one side and look for them in memory on the other.

struct Narrow {
  static constexpr std::size_t bytes = 16;

  template <class T, class Raw>
  static void splat(T x, Raw& all) {
    all = x - Raw{};
  }

  static void stream(const Vector<float, 4>& x, float* to) { std::memcpy(to, &x, sizeof x); }
  static void end_streams() {}
};

// A formula that calls std::sqrt on a pack fails here first, and the compiler's message then prints this
// type's name.
namespace use::gw::sqrt::not_std_sqrt {

struct Portable : Narrow {
  static constexpr bool converts_halves = false;

  static void sqrt(Vector<float, 4>& x) {
    for (int i = 0; i < 4; ++i) x[i] = __builtin_sqrtf(x[i]);
  }
  static void sqrt(Vector<double, 2>& x) {
    for (int i = 0; i < 2; ++i) x[i] = __builtin_sqrt(x[i]);
  }
  /// Bit i is set where lane i of a comparison holds.
  static std::uint32_t lane_bits(const Vector<std::uint32_t, 4>& mask) {
    const auto bits = mask & Vector<std::uint32_t, 4>{1, 2, 4, 8};
    return bits[0] | bits[1] | bits[2] | bits[3];
  }

  template <class Kernel, class... Args>
  [[gnu::flatten, gnu::noinline]] static auto run(Args... args) {
    return Kernel::template run<Portable>(args...);
  }
};

}  // namespace use::gw::sqrt::not_std_sqrt

using use::gw::sqrt::not_std_sqrt::Portable;

#if defined(__x86_64__)

#define GRADWIRE_AVX2 __attribute__((target("avx2,fma,f16c")))

/// It calls the builtins behind <immintrin.h>, which would add most of a second to every file that includes
/// us.
struct Avx2 {
  static constexpr std::size_t bytes = 32;
  static constexpr bool converts_halves = true;
  using Floats = Vector<float, 8>;
  using Words = Vector<std::uint32_t, 8>;

  /// Outside an AVX function, GCC would take this apart into eight insertions before inlining it.
  template <class T, class Raw>
  GRADWIRE_AVX2 static void splat(T x, Raw& all) {
    all = x - Raw{};
  }
  GRADWIRE_AVX2 static void sqrt(Floats& x) { x = __builtin_ia32_sqrtps256(x); }
  GRADWIRE_AVX2 static void sqrt(Vector<double, 4>& x) { x = __builtin_ia32_sqrtpd256(x); }
  GRADWIRE_AVX2 static std::uint32_t lane_bits(const Words& mask) {
    return static_cast<std::uint32_t>(__builtin_ia32_movmskps256(reinterpret_cast<Floats>(mask)));
  }
  /// Stores past the cache, and so without first reading what it overwrites. `to` is aligned like `x`. Other
  /// threads see the values after `end_streams`.
  GRADWIRE_AVX2 static void stream(const Floats& x, float* to) {
#if defined(__clang__)
    __builtin_nontemporal_store(x, reinterpret_cast<Floats*>(to));
#else
    __builtin_ia32_movntps256(to, x);
#endif
  }
  static void end_streams() { __builtin_ia32_sfence(); }

  GRADWIRE_AVX2 static void to_halves(const Floats& x, Words& codes) {
    const Vector<short, 8> halves = __builtin_ia32_vcvtps2ph256(x, 0);  // 0 rounds to nearest even.
#if defined(__clang__)
    codes = __builtin_convertvector(reinterpret_cast<Vector<std::uint16_t, 8>>(halves), Words);
#else
    codes = reinterpret_cast<Words>(__builtin_ia32_pmovzxwd256(halves));
#endif
  }
  GRADWIRE_AVX2 static void from_halves(const Words& codes, Floats& x) {
    const auto wide = reinterpret_cast<Vector<int, 8>>(codes);
    const Vector<int, 4> low = __builtin_ia32_vextractf128_si256(wide, 0);
    x = __builtin_ia32_vcvtph2ps256(
        __builtin_ia32_packusdw128(low, __builtin_ia32_vextractf128_si256(wide, 1)));
  }

  template <class Kernel, class... Args>
  [[gnu::flatten, gnu::noinline]] GRADWIRE_AVX2 static auto run(Args... args) {
    return Kernel::template run<Avx2>(args...);
  }
};

#undef GRADWIRE_AVX2
using Tuned = Avx2;

#elif defined(__aarch64__)

struct Neon : Narrow {
  static constexpr bool converts_halves = true;
  using Floats = Vector<float, 4>;
  using Words = Vector<std::uint32_t, 4>;

  static void sqrt(Floats& x) { x = vsqrtq_f32(x); }
  static void sqrt(Vector<double, 2>& x) { x = vsqrtq_f64(x); }
  static std::uint32_t lane_bits(const Words& mask) { return vaddvq_u32(mask & Words{1, 2, 4, 8}); }
  static void to_halves(const Floats& x, Words& codes) {
    codes = vmovl_u16(vreinterpret_u16_f16(vcvt_f16_f32(x)));
  }
  static void from_halves(const Words& codes, Floats& x) {
    x = vcvt_f32_f16(vreinterpret_f16_u16(vmovn_u32(codes)));
  }

  template <class Kernel, class... Args>
  [[gnu::flatten, gnu::noinline]] static auto run(Args... args) {
    return Kernel::template run<Neon>(args...);
  }
};

using Tuned = Neon;

#else

using Tuned = Portable;

#endif

/// Calls `Kernel::run<Set>(args...)`, compiled for `isa` with all that it calls inlined. Arguments go by
/// value, so that the kernel can keep them in registers while it stores through pointers.
template <class Kernel, class... Args>
typename Kernel::Result run_kernel([[maybe_unused]] Isa isa, [[maybe_unused]] const Args&... args) {
#if defined(__CUDA_ARCH__)
  // nvcc's pass for the GPU never runs this, but would refuse every formula that it saw applied to a pack.
  __builtin_unreachable();
#else
  return isa == Isa::portable ? Portable::run<Kernel>(args...) : Tuned::run<Kernel>(args...);
#endif
}

}  // namespace gradwire::detail
