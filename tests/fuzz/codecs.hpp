#pragma once

#include <cmath>
#include <cstring>
#include <gradwire/compress/spec.hpp>
#include <optional>

#include "fuzz/target.hpp"
#include "support/codecs.hpp"

namespace fuzz {

inline std::vector<std::byte> encode_waves(const gw::AnyCodec& codec, std::size_t count) {
  std::vector<float> values(count);
  for (std::size_t i = 0; i < count; ++i) values[i] = std::sin(static_cast<float>(i));
  std::vector<std::byte> bytes(codec.max_bytes(count));
  gw::Host host;
  bytes.resize(codec.encode(host, values, bytes, 0));
  return bytes;
}

inline void decode(const gw::AnyCodec& codec, std::span<const std::byte> bytes, std::size_t count) {
  std::vector<float> sums(count);
  gw::Host host;
  codec.decode_add(host, bytes, 1, sums);
}

/// A byte picks the codec, the next the number of values, and the rest is the message.
inline constexpr Target message{
    [] {
      Seeds seeds;
      for (std::size_t codec = 0; codec < test::all_codecs.size(); ++codec) {
        for (const std::size_t size : {0U, 3U, 60U}) {
          std::string& seed =
              seeds.emplace_back(std::string{static_cast<char>(codec), static_cast<char>(size)});
          for (const std::byte byte : encode_waves(gw::parse_codec(test::all_codecs.at(codec)), 1 + 7 * size))
            seed += static_cast<char>(byte);
        }
      }
      return seeds;
    },
    [](std::string_view input) {
      if (input.size() < 2) return;
      const auto number_at = [&](std::size_t i) -> std::size_t {
        return static_cast<unsigned char>(input[i]);
      };
      const gw::AnyCodec codec = gw::parse_codec(test::all_codecs.at(number_at(0) % test::all_codecs.size()));
      const std::span<const std::byte> rest = std::as_bytes(std::span(input).subspan(2));
      try {
        decode(codec, std::vector(rest.begin(), rest.end()), 1 + 7 * number_at(1));
      } catch (const gw::Error&) {  // NOLINT(bugprone-empty-catch): a refusal is right
      }
    }};

/// A spec is refused, or its codec works and describes itself by a spec that means the same.
inline constexpr Target spec{test::codecs_of_syncs, [](std::string_view input) {
                               std::optional<gw::AnyCodec> codec;
                               try {
                                 codec = gw::parse_codec(input);
                               } catch (const gw::InvalidArgument&) {
                                 return;
                               }
                               decode(*codec, encode_waves(*codec, 40), 40);
                               require(gw::parse_codec(codec->describe()).describe() == codec->describe(),
                                       "a description names another codec");
                             }};

}  // namespace fuzz
