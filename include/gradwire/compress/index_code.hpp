#pragma once

// Rising indices in the code of Elias (1974) and Fano (1971): about 2 + log2(n / k) bits for each of k below
// n.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>

#include "gradwire/core/device.hpp"
#include "gradwire/core/range.hpp"

namespace gradwire::detail {

/// Three runs of 32-bit words. The first packs each index's `low_bits`. In the second, index number i sets
/// bit i + (index >> low_bits). The third counts the set bits before each group of the second, so that
/// groups can be written and read in parallel.
class IndexCode {
 public:
  /// For `count` indices below `limit`. It is the shortest, so its length falls with neither.
  IndexCode(std::size_t count, std::size_t limit) : IndexCode(count, limit, 0) {
    for (unsigned bits = 1; bits < word_bits && count > 0; ++bits) {
      if (const IndexCode other(count, limit, bits); other.words() < words()) *this = other;
    }
  }

  [[nodiscard]] std::size_t words() const { return low_words_ + high_words_ + groups(); }

  template <Device D>
  void encode(const D& device, std::span<const std::uint32_t> indices, std::span<std::uint32_t> code) const;

  /// An index that a damaged code leaves out becomes the largest possible.
  template <Device D>
  void decode(const D& device, std::span<const std::uint32_t> code, std::span<std::uint32_t> indices) const;

  // One word of the first run, or one group of the others, as one thread of a device sees it.

  GRADWIRE_INLINE void write_low(std::size_t word, const std::uint32_t* indices, std::uint32_t* code) const {
    const std::size_t first_bit = word * word_bits;
    std::uint32_t packed = 0;
    for (std::size_t i = first_bit / low_bits_; i < count_ && i * low_bits_ < first_bit + word_bits; ++i) {
      const std::uint64_t low = indices[i] & low_mask();
      packed |= static_cast<std::uint32_t>(low << (i * low_bits_ + word_bits - first_bit) >> word_bits);
    }
    code[word] = packed;
  }

  GRADWIRE_INLINE void write_high(std::size_t group, const std::uint32_t* indices,
                                  std::uint32_t* code) const {
    const auto bit_of = [&](std::size_t i) { return i + (indices[i] >> low_bits_); };
    std::size_t i = 0;
    for (std::size_t end = count_; i < end;) {
      const std::size_t middle = (i + end) / 2;
      const bool before = bit_of(middle) < group * group_words * word_bits;
      i = before ? middle + 1 : i;
      end = before ? end : middle;
    }
    code[low_words_ + high_words_ + group] = static_cast<std::uint32_t>(i);
    for (std::size_t word = group * group_words; word < end_of(group); ++word) {
      std::uint32_t bits = 0;
      for (; i < count_ && bit_of(i) / word_bits == word; ++i) bits |= 1U << (bit_of(i) % word_bits);
      code[low_words_ + word] = bits;
    }
  }

  GRADWIRE_INLINE void read(std::size_t group, const std::uint32_t* code, std::uint32_t* indices) const {
    std::size_t i = code[low_words_ + high_words_ + group];
    for (std::size_t word = group * group_words; word < end_of(group); ++word) {
      for (std::uint32_t bits = code[low_words_ + word]; bits != 0 && i < count_; bits &= bits - 1, ++i) {
        const auto high = static_cast<std::uint32_t>(word * word_bits + lowest_bit(bits) - i);
        // The word after the last low one belongs to the second run, and is masked away.
        const std::size_t at = i * low_bits_ / word_bits;
        const std::uint64_t pair = code[at] | std::uint64_t{code[at + 1]} << word_bits;
        indices[i] = high << low_bits_ |
                     (static_cast<std::uint32_t>(pair >> (i * low_bits_ % word_bits)) & low_mask());
      }
    }
  }

 private:
  static constexpr unsigned word_bits = 32;
  static constexpr std::size_t group_words = 8;

  IndexCode(std::size_t count, std::size_t limit, unsigned low_bits)
      : count_(count),
        low_bits_(low_bits),
        low_words_(ceil_div(count * low_bits, word_bits)),
        high_words_(count == 0 ? 0 : ceil_div(count + ((limit - 1) >> low_bits), word_bits)) {}

  [[nodiscard]] std::size_t groups() const { return ceil_div(high_words_, group_words); }
  [[nodiscard]] GRADWIRE_INLINE std::uint32_t low_mask() const { return (1U << low_bits_) - 1; }
  [[nodiscard]] GRADWIRE_INLINE std::size_t end_of(std::size_t group) const {
    return (group + 1) * group_words < high_words_ ? (group + 1) * group_words : high_words_;
  }

  GRADWIRE_INLINE static unsigned lowest_bit(std::uint32_t bits) {
#if defined(__CUDA_ARCH__)
    return static_cast<unsigned>(__ffs(static_cast<int>(bits)) - 1);
#else
    return static_cast<unsigned>(__builtin_ctz(bits));
#endif
  }

  std::size_t count_;
  unsigned low_bits_;
  std::size_t low_words_;
  std::size_t high_words_;
};

struct WriteIndices {
  IndexCode layout;
  std::size_t groups;
  const std::uint32_t* indices;
  std::uint32_t* code;

  GRADWIRE_INLINE void operator()(std::size_t i) const {
    i < groups ? layout.write_high(i, indices, code) : layout.write_low(i - groups, indices, code);
  }
};

struct ReadIndices {
  IndexCode layout;
  const std::uint32_t* code;
  std::uint32_t* indices;

  GRADWIRE_INLINE void operator()(std::size_t group) const { layout.read(group, code, indices); }
};

template <Device D>
void IndexCode::encode(const D& device, std::span<const std::uint32_t> indices,
                       std::span<std::uint32_t> code) const {
  device.for_indices(groups() + low_words_, WriteIndices{*this, groups(), indices.data(), code.data()});
}

template <Device D>
void IndexCode::decode(const D& device, std::span<const std::uint32_t> code,
                       std::span<std::uint32_t> indices) const {
  device.fill(std::as_writable_bytes(indices), std::byte{0xff});
  device.for_indices(groups(), ReadIndices{*this, code.data(), indices.data()});
}

}  // namespace gradwire::detail
