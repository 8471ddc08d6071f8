#pragma once

// Reductions of the ranks' elements in a GPU's memory, with the results of comm/reduction.hpp.

#include <cstddef>
#include <cstdint>
#include <span>

#include "gradwire/comm/reduction.hpp"
#include "gradwire/device/cuda.cuh"
#include "gradwire/device/cuda/table.cuh"

namespace gradwire::detail {

template <Element E, Element Out = E>
struct FoldKernel {
  static constexpr unsigned width = sizeof(uint4) / sizeof(E);
  using Part = Fragment<E, 1, width>;

  const Term* terms;
  std::size_t term_count;
  Op op;
  int ranks;
  Out* out;
  std::size_t count;

  __device__ void operator()(Grid grid) const {
    for (std::size_t first = grid.thread() * width; first < count; first += grid.threads() * width) {
      switch (op) {
        case Op::sum: fold<Op::sum>(first); break;
        case Op::mean: fold<Op::mean>(first); break;
        case Op::min: fold<Op::min>(first); break;
        case Op::max: fold<Op::max>(first); break;
      }
    }
  }

  template <Op Kind>
  __device__ void fold(std::size_t first) const {
    using Sum = decltype(enter<Kind>(E{}, 1));
    Sum sums[width]{};  // NOLINT(*-c-arrays)
    for (std::size_t term = 0; term < term_count; ++term) {
      const Part part(reinterpret_cast<const E*>(terms[term].bytes), first, count);
      GRADWIRE_UNROLL
      for (unsigned i = 0; i < width; ++i) {
        const Sum next = enter<Kind>(part[i], terms[term].weight);
        sums[i] = term == 0 ? next : combine<Kind>(sums[i], next);
      }
    }
    Fragment<Out, 1, width> results;
    GRADWIRE_UNROLL
    for (unsigned i = 0; i < width; ++i)
      results[i] = static_cast<Out>(Kind == Op::mean ? sums[i] / static_cast<Sum>(ranks) : sums[i]);
    results.store(out, first, count);
  }

  /// An element in the type of its partial results.
  template <Op Kind>
  GRADWIRE_INLINE static auto enter(E element, [[maybe_unused]] double weight) {
    if constexpr (Integer<E>) {
      return static_cast<IntegerSum<E, Kind>>(+element);
    } else {
      using T = std::conditional_t<Real<E>, E, float>;
      return static_cast<T>(weight) * static_cast<T>(element);
    }
  }

  template <Op Kind, class Sum>
  __device__ static Sum combine(Sum so_far, Sum next) {
    if constexpr (Real<Sum>) {
      // NOLINTNEXTLINE(misc-redundant-expression): a NaN, which no comparison would pick
      if (next != next) return next;
    }
    return fold_scalars<Kind>(so_far, next);
  }
};

template <Element... E>
struct FoldLauncher {
  /// Launches the kernel of the type that `reduction` names.
  static void launch(const Stream& stream, const Reduction& reduction, std::span<const Term> terms, int ranks,
                     std::span<std::byte> out) {
    const auto launch_as = [&]<class Each, class Out>(Each /*type*/, std::span<Out> results) {
      stream.launch(stream.blocks_for(ceil_div(results.size() * sizeof(Each), block_threads * sizeof(uint4))),
                    FoldKernel<Each, Out>{terms.data(), terms.size(), reduction.op, ranks, results.data(),
                                          results.size()});
    };
    if (reduction.widens) {
      return reduction.type == DType::f16 ? launch_as(Half(), elements_in<float>(out))
                                          : launch_as(BFloat16(), elements_in<float>(out));
    }
    ((dtype_of<E>() == reduction.type ? launch_as(E(), elements_in<E>(out)) : void()), ...);
  }
};

/// As `Reduction::Fold`.
inline void fold_on_gpu(const Cuda& gpu, const Reduction& reduction, std::span<const Term> terms, int ranks,
                        std::span<std::byte> out) {
  const auto room = gpu.scratch<std::byte>(TableWriter<Term>::bytes_for(terms.size()));
  TableWriter<Term> table(gpu.queue(), room.span());
  for (const Term& term : terms) table.add(term);
  FoldLauncher<std::uint8_t, std::uint16_t, std::uint32_t, std::uint64_t, std::int8_t, std::int16_t,
               std::int32_t, std::int64_t, Half, BFloat16, float, double>::launch(gpu.queue(), reduction,
                                                                                  {table.finish(),
                                                                                   terms.size()},
                                                                                  ranks, out);
}

}  // namespace gradwire::detail
