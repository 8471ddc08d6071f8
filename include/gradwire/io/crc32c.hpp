#pragma once

// The Castagnoli CRC, which checkpoints and TensorBoard's records use.

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

#include "gradwire/core/inline.hpp"
#include "gradwire/device/isa.hpp"

namespace gradwire::detail {
namespace crc {

/// Polynomials are reflected: the highest bit is the constant term.
constexpr std::uint32_t times_x(std::uint32_t p) { return (p >> 1U) ^ ((p & 1U) * 0x82f6'3b78U); }

constexpr std::uint32_t product(std::uint32_t a, std::uint32_t b) {
  std::uint32_t sum = 0;
  for (; a != 0; a <<= 1U, b = times_x(b)) sum ^= (a >> 31U) * b;
  return sum;
}

/// Table k holds the remainder of a byte that k zero bytes follow.
inline constexpr auto tables = [] {
  std::array<std::array<std::uint32_t, 256>, 8> all{};
  for (std::uint32_t byte = 0; byte < 256; ++byte) {
    std::uint32_t remainder = byte;
    for (auto& table : all) {
      for (int bit = 0; bit < 8; ++bit) remainder = times_x(remainder);
      table[byte] = remainder;
    }
  }
  return all;
}();

inline std::uint64_t word_at(const std::byte* bytes) {
  std::uint64_t word = 0;
  std::memcpy(&word, bytes, sizeof word);
  return word;
}

inline std::uint32_t by_tables(std::uint32_t remainder, std::span<const std::byte> bytes) {
  for (; bytes.size() >= 8; bytes = bytes.subspan(8)) {
    const std::uint64_t word = word_at(bytes.data()) ^ remainder;
    remainder = 0;
    GRADWIRE_UNROLL
    for (std::size_t i = 0; i < 8; ++i) remainder ^= tables[7 - i][(word >> (8 * i)) & 0xffU];
  }
  for (const std::byte byte : bytes)
    remainder = (remainder >> 8U) ^ tables[0][(remainder ^ static_cast<std::uint32_t>(byte)) & 0xffU];
  return remainder;
}

#if defined(__x86_64__) || defined(__aarch64__)

/// This is assembly because a builtin would need the whole caller built for the extension.
inline void take_word(std::uint64_t& sum, const std::byte* at) {
#if defined(__x86_64__)
  __asm__("crc32q %1, %0" : "+r"(sum) : "r"(word_at(at)));
#else
  __asm__(".arch_extension crc\n\tcrc32cx %w0, %w0, %x1" : "+r"(sum) : "r"(word_at(at)));
#endif
}

/// The first Arm processors with 64 bits could do without it.
inline bool has_instruction(Isa isa) {
#if defined(__aarch64__) && defined(__linux__)
  constexpr unsigned long crc32 = 1U << 7U;  // NOLINT(google-runtime-int): the type of getauxval
  return isa == Isa::neon && (getauxval(AT_HWCAP) & crc32) != 0;
#else
  return isa != Isa::portable;
#endif
}

/// The instruction takes up to three cycles and can start in every one, so three lanes run side by side.
inline std::uint32_t by_instruction(std::uint32_t remainder, std::span<const std::byte> bytes) {
  constexpr unsigned lane_bits_log2 = 16;
  constexpr std::size_t lane = (std::size_t{1} << lane_bits_log2) / 8;
  constexpr std::uint32_t past_lane = [] {
    std::uint32_t power = times_x(1U << 31U);
    for (unsigned i = 0; i < lane_bits_log2; ++i) power = product(power, power);
    return power;
  }();
  for (; bytes.size() >= 3 * lane; bytes = bytes.subspan(3 * lane)) {
    std::uint64_t first = remainder, second = 0, third = 0;
    for (const std::byte* at = bytes.data(); at != bytes.data() + lane; at += 8) {
      take_word(first, at);
      take_word(second, at + lane);
      take_word(third, at + 2 * lane);
    }
    remainder = product(past_lane, static_cast<std::uint32_t>(first)) ^ static_cast<std::uint32_t>(second);
    remainder = product(past_lane, remainder) ^ static_cast<std::uint32_t>(third);
  }
  std::uint64_t sum = remainder;
  for (; bytes.size() >= 8; bytes = bytes.subspan(8)) take_word(sum, bytes.data());
  return by_tables(static_cast<std::uint32_t>(sum), bytes);
}

#endif

}  // namespace crc

/// `before` is the CRC of the bytes that came before these.
inline std::uint32_t crc32c(std::span<const std::byte> bytes, std::uint32_t before = 0,
                            [[maybe_unused]] Isa isa = best_isa()) {
#if defined(__x86_64__) || defined(__aarch64__)
  if (crc::has_instruction(isa)) return ~crc::by_instruction(~before, bytes);
#endif
  return ~crc::by_tables(~before, bytes);
}

}  // namespace gradwire::detail
