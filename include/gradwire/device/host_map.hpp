#pragma once

// The host's element-wise loop, behind `Host::for_each` and `Host::sum`.

#include <algorithm>
#include <array>
#include <cstddef>
#include <span>
#include <type_traits>

#include "gradwire/core/buffer.hpp"
#include "gradwire/core/range.hpp"
#include "gradwire/device/pack_memory.hpp"

namespace gradwire::detail {

/// The lanes of the widest pack. Loops run on multiples of this.
inline constexpr std::size_t most_lanes = 8;

/// The order in which a loop visits its arrays: short turns that rotate through a few distant stripes. One
/// core gets more from memory when it follows about eight streams than when it follows one to four. Twelve
/// can halve the rate.
template <std::size_t Arrays>
class Turns {
 public:
  static constexpr std::size_t length = 64;

  GRADWIRE_HOST_INLINE explicit Turns(std::size_t count)
      : count_(count), per_stripe_(count / (stripes * length)) {}

  [[nodiscard]] GRADWIRE_HOST_INLINE std::size_t size() const { return ceil_div(count_, length); }

  GRADWIRE_HOST_INLINE Range operator[](std::size_t turn) const {
    const std::size_t place =
        turn < stripes * per_stripe_ ? turn % stripes * per_stripe_ + turn / stripes : turn;
    return {place * length, std::min(count_, (place + 1) * length)};
  }

 private:
  static constexpr std::size_t stripes = Arrays <= 2 ? 4 : 2;

  std::size_t count_;
  std::size_t per_stripe_;
};

/// Calls a formula on each pack of some arrays, and returns the sum of its results if it has any.
template <Real T>
struct MapKernel {
  using Result = double;

  /// Lanes add up this many turns in `T` before their sum moves to a double.
  static constexpr std::size_t turns_per_sum = 64;

  /// `count` is a multiple of `most_lanes`. In a padded tail, only the first `live` results count.
  template <class Set, class F, class... E>
  GRADWIRE_HOST_INLINE static double run(const F& formula, std::size_t count, std::size_t live,
                                         E*... arrays) {
    using P = Pack<T, Set>;
    const Turns<sizeof...(E)> turns(count);
    double total = 0;
    std::array<P, 4> sums;  // They take turns, so that no addition waits for the one before it.
    for (std::size_t turn = 0; turn < turns.size(); ++turn) {
      const Range range = turns[turn];
      (prefetch_turn(arrays + range.begin), ...);
      if constexpr (std::is_void_v<decltype(apply<P>(formula, Operand<P, E>(arrays)...))>) {
        for (std::size_t i = range.begin; i < range.end; i += P::lanes)
          apply<P>(formula, Operand<P, E>(arrays + i)...);
      } else {
        std::size_t i = range.begin;
        for (; i + 4 * P::lanes <= range.end && live == count; i += 4 * P::lanes) {
          GRADWIRE_UNROLL
          for (std::size_t j = 0; j < 4; ++j)
            sums[j] += apply<P>(formula, Operand<P, E>(arrays + i + j * P::lanes)...);
        }
        for (; i < range.end; i += P::lanes) {
          const std::size_t left = std::min(live - std::min(live, i), P::lanes);
          sums[0] += select(lane_indices<P>() < left, apply<P>(formula, Operand<P, E>(arrays + i)...), 0);
        }
        if ((turn + 1) % turns_per_sum != 0 && turn + 1 != turns.size()) continue;
        const P sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
        for (std::size_t lane = 0; lane < P::lanes; ++lane) total += static_cast<double>(sum.raw[lane]);
        sums[0] = sums[1] = sums[2] = sums[3] = 0;
      }
    }
    return total;
  }

 private:
  template <class E>
  GRADWIRE_HOST_INLINE static void prefetch_turn(const E* first) {
    GRADWIRE_UNROLL
    for (std::size_t at = 0; at < Turns<1>::length * sizeof(E); at += cache_line) prefetch_ahead(first, at);
  }

  /// A pack that is loaded now and, unless its array is const, stored at the end of the expression.
  template <class P, class E>
  class Operand {
   public:
    GRADWIRE_HOST_INLINE explicit Operand(E* home) : pack_(load<P>(home)), home_(home) {}
    Operand(const Operand&) = delete;
    Operand& operator=(const Operand&) = delete;
    GRADWIRE_HOST_INLINE ~Operand() {
      if constexpr (!std::is_const_v<E>) store(pack_, home_);
    }
    GRADWIRE_HOST_INLINE P& pack() { return pack_; }

   private:
    P pack_;
    E* home_;
  };

  template <class P, class F, class... E>
  GRADWIRE_HOST_INLINE static auto apply(const F& formula, Operand<P, E>&&... operands) {
    return formula(operands.pack()...);
  }
};

/// The last few elements of an array, padded with zeros to a length that a kernel takes. They are written
/// back on destruction, unless the array is const.
template <class E, std::size_t Length>
class PaddedTail {
 public:
  explicit PaddedTail(std::span<E> tail) : tail_(tail) {
    std::memcpy(data_bytes(), tail.data(), tail.size_bytes());
  }
  PaddedTail(const PaddedTail&) = delete;
  PaddedTail& operator=(const PaddedTail&) = delete;
  ~PaddedTail() {
    if constexpr (!std::is_const_v<E>) std::memcpy(tail_.data(), data_bytes(), tail_.size_bytes());
  }
  E* data() { return padded_.data(); }

 private:
  std::byte* data_bytes() { return reinterpret_cast<std::byte*>(padded_.data()); }

  std::span<E> tail_;
  std::array<std::remove_const_t<E>, Length> padded_{};
};

/// The tail runs through the very instructions that the rest does, so every element rounds alike.
template <Real T, class F, class... E>
[[gnu::noinline]] double map(Isa isa, const F& formula, std::size_t count, std::span<E>... arrays) {
  const std::size_t tail = count % most_lanes;
  const std::size_t whole = count - tail;
  const double total = run_kernel<MapKernel<T>>(isa, formula, whole, whole, arrays.data()...);
  if (tail == 0) return total;
  return total + run_kernel<MapKernel<T>>(isa, formula, most_lanes, tail,
                                          PaddedTail<E, most_lanes>(arrays.subspan(whole, tail)).data()...);
}

}  // namespace gradwire::detail
