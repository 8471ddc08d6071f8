#pragma once

/// Marks a formula: a function that is inlined into the loop that calls it, on whichever device and
/// instruction set that loop was built for.
#if defined(__CUDACC__)
#define GRADWIRE_INLINE __host__ __device__ __forceinline__
#else
#define GRADWIRE_INLINE __attribute__((always_inline)) inline
#endif

/// The same for code that only ever runs on the host.
#define GRADWIRE_HOST_INLINE __attribute__((always_inline)) inline

/// Marks set-up and error paths. They are compiled once and for size, which keeps users' builds short. For
/// the same reason, a few functions that a step calls from many places are `[[gnu::noinline]]`.
#define GRADWIRE_COLD [[gnu::cold, gnu::noinline]]

/// Unrolls the next loop, which -O2 alone does not. nvcc's pass for the host knows no such pragma.
#if defined(__CUDA_ARCH__)
#define GRADWIRE_UNROLL _Pragma("unroll")
#elif defined(__CUDACC__)
#define GRADWIRE_UNROLL
#else
#define GRADWIRE_UNROLL _Pragma("GCC unroll 16")
#endif
