#include <gradwire/io/crc32c.hpp>

#include "support/checks.hpp"

TEST_CASE("the checksum is CRC-32C on every instruction set, at any length and in any pieces") {
  const test::Floats values = test::normal(20'000, 1);
  const std::span<const std::byte> bytes = std::as_bytes(std::span(values)).subspan(1);
  for (const gw::Isa isa : test::instruction_sets()) {
    CHECK(gw::detail::crc32c(std::as_bytes(std::span(std::string_view("123456789"))), 0, isa) == 0xe306'9283);
    std::uint32_t by_bits = ~0U;
    for (std::size_t length = 0; length < bytes.size(); ++length) {
      if (length < 20 || length % 8192 < 2) {
        const std::uint32_t first = gw::detail::crc32c(bytes.first(length / 9), 0, isa);
        CHECK(gw::detail::crc32c(bytes.first(length), 0, isa) == ~by_bits);
        CHECK(gw::detail::crc32c(bytes.first(length).subspan(length / 9), first, isa) == ~by_bits);
      }
      by_bits ^= static_cast<std::uint32_t>(bytes[length]);
      for (int bit = 0; bit < 8; ++bit) by_bits = (by_bits >> 1U) ^ (by_bits % 2 == 0 ? 0 : 0x82f6'3b78U);
    }
  }
}
