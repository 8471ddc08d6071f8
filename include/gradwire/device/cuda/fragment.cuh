#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "gradwire/core/dtype.hpp"
#include "gradwire/device/cuda/runtime.cuh"

namespace gradwire::detail {

/// One thread's part of an array, in registers: `Runs` runs of `Width` elements, `Stride` apart.
///
/// It moves in 128-bit words where the address and the length allow, and else element by element. Which
/// thread holds which element does not depend on that, so neither does any result. Past the end it holds
/// zeros.
template <Element E, unsigned Runs, unsigned Width, unsigned Stride = Width>
class Fragment {
 public:
  static constexpr unsigned length = Runs * Width;

  /// How far element `i` lies from the first.
  GRADWIRE_INLINE static constexpr unsigned offset(unsigned i) { return i / Width * Stride + i % Width; }

  Fragment() = default;

  /// Loads from `first` on, of an array of `count` elements.
  __device__ Fragment(const E* array, std::size_t first, std::size_t count) {
    if (in_words(array, first, count)) {
      GRADWIRE_UNROLL
      for (unsigned i = 0; i < length; i += per_word) {
        const uint4 word = *reinterpret_cast<const uint4*>(array + first + offset(i));
        std::memcpy(static_cast<void*>(elements_ + i), &word, sizeof word);
      }
    } else {
      GRADWIRE_UNROLL
      for (unsigned i = 0; i < length; ++i) {
        if (first + offset(i) < count) elements_[i] = array[first + offset(i)];
      }
    }
  }

  __device__ void store(E* array, std::size_t first, std::size_t count) const {
    if (in_words(array, first, count)) {
      GRADWIRE_UNROLL
      for (unsigned i = 0; i < length; i += per_word) {
        uint4 word;
        std::memcpy(&word, elements_ + i, sizeof word);
        // nvcc splits a plain store in four where it cannot tell that the memory is global.
        __stwb(reinterpret_cast<uint4*>(array + first + offset(i)), word);
      }
    } else {
      GRADWIRE_UNROLL
      for (unsigned i = 0; i < length; ++i) {
        if (first + offset(i) < count) array[first + offset(i)] = elements_[i];
      }
    }
  }

  __device__ E& operator[](unsigned i) { return elements_[i]; }
  __device__ const E& operator[](unsigned i) const { return elements_[i]; }

 private:
  static constexpr unsigned per_word = sizeof(uint4) / sizeof(E);
  static_assert(Width % per_word == 0 && Stride % per_word == 0);

  __device__ static bool in_words(const E* array, std::size_t first, std::size_t count) {
    return first + offset(length - 1) < count &&
           reinterpret_cast<std::uintptr_t>(array + first) % sizeof(uint4) == 0;
  }

  E elements_[length]{};  // NOLINT(*-c-arrays)
};

}  // namespace gradwire::detail
