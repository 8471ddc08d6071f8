#pragma once

// The GPU's element-wise kernels, behind `for_each`, `for_each_if` and `accumulate`.

#include <cstddef>
#include <span>
#include <type_traits>
#include <utility>

#include "gradwire/core/range.hpp"
#include "gradwire/device/cuda/cooperation.cuh"
#include "gradwire/device/cuda/fragment.cuh"
#include "gradwire/device/loop_checks.hpp"

namespace gradwire::detail {

/// A block works through one tile at a time, each thread with a few elements of it.
inline constexpr unsigned thread_elements = 8;
inline constexpr std::size_t block_elements = std::size_t{block_threads} * thread_elements;

template <std::size_t Place, class E>
struct ArrayAt {
  explicit ArrayAt(E* first) : data(first) {}
  E* data;
};

template <Real T, class F, class Places, class... E>
class BasicLoop;

/// A formula and its arrays.
template <Real T, class F, std::size_t... Place, class... E>
class BasicLoop<T, F, std::index_sequence<Place...>, E...> : ArrayAt<Place, E>... {
 public:
  static_assert(std::is_trivially_copyable_v<F>, "a formula is copied to the GPU byte by byte");

  BasicLoop(const F& formula, std::size_t count, E*... arrays)
      : ArrayAt<Place, E>(arrays)..., formula_(formula), count_(count) {}

  [[nodiscard]] GRADWIRE_INLINE std::size_t tiles() const { return ceil_div(count_, block_elements); }
  __device__ F& formula() { return formula_; }

  /// Returns the sum of what the formula returns for this thread's elements.
  // NOLINTNEXTLINE(modernize-use-nodiscard): most formulas return nothing
  __device__ T run(std::size_t tile) const {
    const std::size_t first = tile * block_elements + std::size_t{threadIdx.x} * width;
    return apply(first, Part<E>(ArrayAt<Place, E>::data, first, count_)...);
  }

 private:
  /// The narrowest type fills a 128-bit word.
  static constexpr unsigned width = ((sizeof(E) == 2) || ...) ? 8 : 4;

  template <class Stored>
  using Part = Fragment<std::remove_const_t<Stored>, thread_elements / width, width, block_threads * width>;

  /// One element as a `T`, which goes back to its place at the end of the expression.
  template <class Stored>
  class Operand {
   public:
    __device__ explicit Operand(Stored& home) : value_(static_cast<T>(home)), home_(home) {}
    Operand(const Operand&) = delete;
    Operand& operator=(const Operand&) = delete;
    __device__ ~Operand() {
      using Through = std::conditional_t<Real<Stored>, Stored, float>;
      if constexpr (!std::is_const_v<Stored>) home_ = static_cast<Stored>(static_cast<Through>(value_));
    }
    __device__ T& value() { return value_; }

   private:
    T value_;
    Stored& home_;
  };

  /// All loads come before the first use, so that they are in flight together. The compiler drops those of an
  /// array that the formula only writes.
  // NOLINTNEXTLINE(modernize-use-nodiscard)
  __device__ T apply(std::size_t first, Part<E>... parts) const {
    T sum = 0;
    GRADWIRE_UNROLL
    for (unsigned i = 0; i < thread_elements; ++i) {
      if constexpr (std::is_void_v<decltype(formula_(Operand<E>(parts[i]).value()...))>) {
        formula_(Operand<E>(parts[i]).value()...);
      } else {
        const T result = formula_(Operand<E>(parts[i]).value()...);
        if (first + Part<T>::offset(i) < count_) sum += result;
      }
    }
    (store(parts, ArrayAt<Place, E>::data, first), ...);
    return sum;
  }

  template <class Stored>
  __device__ void store([[maybe_unused]] const Part<Stored>& part, [[maybe_unused]] Stored* array,
                        [[maybe_unused]] std::size_t first) const {
    if constexpr (!std::is_const_v<Stored>) part.store(array, first, count_);
  }

  F formula_;
  std::size_t count_;
};

template <Real T, class F, Floating... E>
using Loop = BasicLoop<T, F, std::index_sequence_for<E...>, E...>;

template <Real T, class F, Floating... E>
auto loop_of(const F& formula, std::span<E>... arrays) {
  return Loop<T, F, LoopElement<E>...>(formula, common_length(arrays.size()...), for_loop(arrays).data()...);
}

template <class L>
struct ForEachKernel {
  L loop;

  __device__ void operator()(Grid grid) const {
    for (std::size_t tile = grid.block; tile < loop.tiles(); tile += grid.blocks) loop.run(tile);
  }
};

/// Each block leaves its own sum, and `TotalKernel` adds those. Atomics would add in another order every
/// time.
template <class L>
struct SumKernel {
  L loop;
  double* block_totals;

  __device__ void operator()(Grid grid) const {
    double sum = 0;
    for (std::size_t tile = grid.block; tile < loop.tiles(); tile += grid.blocks)
      sum += static_cast<double>(loop.run(tile));
    sum = block_sums(sum).total;
    if (threadIdx.x == 0) block_totals[grid.block] = sum;
  }
};

struct TotalKernel {
  const double* terms;
  unsigned count;
  double* total;

  __device__ void operator()(Grid /*grid*/) const {
    double sum = 0;
    for (unsigned i = threadIdx.x; i < count; i += block_threads) sum += terms[i];
    sum = block_sums(sum).total;
    if (threadIdx.x == 0) *total += sum;
  }
};

template <class L>
struct ForEachIfKernel {
  L loop;

  __device__ void operator()(Grid grid) const {
    ForEachKernel<L> started{loop};
    if (started.loop.formula().start()) started(grid);
  }
};

template <class F>
struct IndicesKernel {
  F action;
  std::size_t count;

  __device__ void operator()(Grid grid) const {
    for (std::size_t i = grid.thread(); i < count; i += grid.threads()) action(i);
  }
};

template <class F>
struct OnceKernel {
  F action;

  __device__ void operator()(Grid /*grid*/) const {
    if (threadIdx.x == 0) action();
  }
};

}  // namespace gradwire::detail
