// What holds for every codec, then what each kind promises beyond that.

#include <gradwire/compress/spec.hpp>
#include <numeric>
#include <set>

#include "support/checks.hpp"
#include "support/codecs.hpp"

using test::Floats;
using Bytes = std::vector<std::byte>;

namespace {

static_assert(gw::Codec<gw::Dense> && gw::Codec<gw::Fp16> && gw::Codec<gw::Quantize<4>> &&
              gw::Codec<gw::TopK>);
static_assert(gw::Codec<decltype(gw::Threshold{} | gw::Bf16{})> && gw::Codec<gw::AnyCodec> &&
              !gw::Codec<int>);

constexpr std::array<std::size_t, 9> counts{0, 1, 7, 31, 255, 256, 257, 1000, 20'011};

/// Also checks that nothing is written past `max_bytes`.
Bytes encode(const gw::AnyCodec& codec, const Floats& values, std::uint64_t seed = 1,
             gw::Isa isa = gw::best_isa()) {
  gw::Host host(isa);
  const std::size_t bound = codec.max_bytes(values.size());
  Bytes message(bound + 64, std::byte{0xa5});
  const std::size_t used = codec.encode(host, values, std::span(message).first(bound), seed);
  if (std::count(message.end() - 64, message.end(), std::byte{0xa5}) != 64)
    FAIL("encode wrote past its room");
  message.resize(used);
  return message;
}

Floats decode(const gw::AnyCodec& codec, const Bytes& message, std::size_t count,
              gw::Isa isa = gw::best_isa()) {
  gw::Host host(isa);
  Floats sums(count);
  codec.decode_add(host, message, 1, sums);
  return sums;
}

Floats round_trip(const gw::AnyCodec& codec, const Floats& values, std::uint64_t seed = 1) {
  return decode(codec, encode(codec, values, seed), values.size());
}

void for_every_codec(const std::function<void(const gw::AnyCodec&)>& check) {
  for (const std::string spec : test::all_codecs) {
    INFO(spec);
    check(gw::parse_codec(spec));
  }
}

Floats scaled(Floats values, float factor) {
  for (float& value : values) value *= factor;
  return values;
}

struct Backwards {
  static std::size_t max_kept(std::size_t /*count*/) { return 2; }
  static std::size_t select(gw::Host& /*host*/, std::span<const float> /*values*/,
                            std::span<std::uint32_t> indices, std::span<float> kept) {
    indices[0] = 3, indices[1] = 1;
    kept[0] = kept[1] = 1;
    return 2;
  }
};

/// The message of a block format, built one value at a time from the documented layout.
template <class Format>
Bytes by_layout(const Floats& values, std::uint64_t seed) {
  using Layout = gw::detail::BlockLayout<Format>;
  std::vector<std::uint32_t> words(Layout::bytes(values.size()) / 4);
  for (std::size_t first = 0; first < values.size(); first += 256) {
    const auto block = std::span(values).subspan(first, std::min<std::size_t>(256, values.size() - first));
    float scale = 1;
    if constexpr (Layout::scaled) {
      scale = Format::scale(std::abs(std::ranges::max(block, {}, [](float x) { return std::abs(x); })));
      words[Layout::code_words(values.size()) + first / 256] = gw::to_bits(scale);
    }
    for (std::size_t i = 0; i < block.size(); ++i) {
      const auto counter = static_cast<std::uint32_t>(gw::detail::mix64(seed + first / 256) + i);
      const std::size_t group = (first + i) / (256 / Format::bits), place = i % (256 / Format::bits);
      words[8 * group + place % 8] |= Format::code(block[i], scale, gw::detail::draw(counter))
                                      << (place / 8 * Format::bits);
    }
  }
  const auto bytes = std::as_bytes(std::span(words));
  return {bytes.begin(), bytes.end()};
}

}  // namespace

TEST_CASE("decode_add adds the factor times the values") {
  for_every_codec([](const gw::AnyCodec& codec) {
    for (const std::size_t count : counts) {
      const Bytes message = encode(codec, test::normal(count, 1));
      Floats sums = test::normal(count + 1, 2), expected = sums;
      const Floats decoded = decode(codec, message, count);
      for (std::size_t i = 0; i < count; ++i) expected[i] -= 0.25f * decoded[i];
      gw::Host host;
      codec.decode_add(host, message, -0.25f, std::span(sums).first(count));
      CHECK(test::distance(sums, expected) < 1e-6);
    }
  });
}

TEST_CASE("every instruction set writes the same message and reads the same values" *
          doctest::skip(!test::has_subnormals)) {
  for_every_codec([](const gw::AnyCodec& codec) {
    for (const std::size_t count : counts) {
      for (const float size : {1.0f, 1e-41f, 1e37f}) {
        const Floats values = scaled(test::normal(count, 3), size);
        const Bytes message = encode(codec, values, 9, gw::Isa::portable);
        CHECK(message == encode(codec, values, 9));
        CHECK(test::distance(decode(codec, message, count, gw::Isa::portable),
                             decode(codec, message, count)) == 0);
      }
    }
  });
}

TEST_CASE("block messages have the documented layout" * doctest::skip(!test::has_subnormals)) {
  using namespace gw::detail;
  for (const std::size_t count : counts) {
    const Floats values = test::normal(count, 4);
    CHECK(encode(gw::Fp16{}, values, 5) == by_layout<Fp16Format>(values, 5));
    CHECK(encode(gw::Bf16{}, values, 5) == by_layout<Bf16Format>(values, 5));
    CHECK(encode(gw::Quantize<8>{}, values, 5) == by_layout<QuantizeFormat<8>>(values, 5));
    CHECK(encode(gw::Quantize<4>{}, values, 5) == by_layout<QuantizeFormat<4>>(values, 5));
    CHECK(encode(gw::Quantize<2>{}, values, 5) == by_layout<QuantizeFormat<2>>(values, 5));
  }
}

TEST_CASE("zeros stay zeros, and finite stays finite") {
  for_every_codec([](const gw::AnyCodec& codec) {
    CHECK(test::distance(round_trip(codec, Floats(300, 0)), Floats(300, 0)) == 0);
    constexpr float largest = std::numeric_limits<float>::max();
    for (const Floats& values :
         {Floats(300, largest), Floats{-largest, 1e-45f, 1, largest}, Floats(300, 1e-45f)}) {
      CHECK(std::ranges::all_of(round_trip(codec, values),
                                [](float x) { return gw::detail::key_of(x) < 0x7f80'0000; }));
    }
  });
}

TEST_CASE("a message of the wrong length, or too little room for one, is refused") {
  for_every_codec([](const gw::AnyCodec& codec) {
    const Floats values = test::normal(300, 5);
    Bytes message = encode(codec, values);
    for (const std::size_t length : {message.size() + 4, message.size() - 4, std::size_t{0}}) {
      message.resize(length);
      test::check_error([&] { decode(codec, message, 300); }, {"is not an encoding of"});
    }
    gw::Host host;
    test::check_error<gw::InvalidArgument>([&] { codec.encode(host, values, message, 0); },
                                           {"room for 0 bytes"});
  });
}

TEST_CASE("a sparse message with an index out of range is refused") {
  Bytes message = encode(gw::TopK{.ratio = 0.1}, {9, 0, 0, 0, 0, 0, 0, 0, 0, 0});
  message[4] = std::byte{0};
  message[5] = std::byte{4};  // One index has no low bits, so bit 10 stands for index 10.
  test::check_error([&] { decode(gw::TopK{.ratio = 0.1}, message, 10); }, {"index 10 for 10 values"});
  message[5] = std::byte{0};
  test::check_error([&] { decode(gw::TopK{.ratio = 0.1}, message, 10); }, {"index 4294967295 for 10 values"});
}

TEST_CASE("indices come back from their code at any density, in little more than 2 + log2(n / k) bits each") {
  for (const std::size_t limit : {1UL, 2UL, 33UL, 1000UL, 70'001UL, 0xffff'ffffUL}) {
    for (const std::size_t wanted : {1UL, 2UL, 31UL, 700UL, 70'001UL}) {
      for (const std::size_t spread : {limit, std::min(limit, 2 * wanted)}) {  // Even, or bunched at the end.
        std::set<std::uint32_t> chosen{static_cast<std::uint32_t>(limit - 1)};
        for (std::size_t i = 1; i < wanted; ++i)
          chosen.insert(static_cast<std::uint32_t>(limit - 1 - gw::detail::mix64(i) % spread));
        const std::vector<std::uint32_t> indices(chosen.begin(), chosen.end());
        const gw::detail::IndexCode layout(indices.size(), limit);
        std::vector<std::uint32_t> code(layout.words()), back(indices.size());
        layout.encode(gw::Host(), indices, code);
        layout.decode(gw::Host(), code, back);
        CHECK(back == indices);
        const auto k = static_cast<double>(indices.size());
        CHECK(32 * static_cast<double>(code.size()) <=
              k * (2.4 + std::log2(static_cast<double>(limit) / k)) + 96);
      }
    }
  }
}

TEST_CASE("a selector whose indices do not rise is named") {
  test::check_error<gw::InvalidArgument>([] { encode(Backwards{} | gw::Dense{}, Floats(5)); },
                                         {"index 1 after 3", "must rise"});
}

TEST_CASE("Sign sends each block's mean magnitude with each value's sign, and zero counts as positive") {
  for (const float size : {1.0f, 1e-30f, 1e37f}) {
    Floats values = scaled(test::normal(300, 9), size);
    values[7] = 0;
    values[8] = test::float_with(0x8000'0000);
    Floats expected(300);
    for (const gw::detail::Range block : {gw::detail::Range{0, 256}, {256, 300}}) {
      double mean = 0;
      for (const float x : block.of(std::span(values)))
        mean += std::abs(double{x}) / static_cast<double>(block.size());
      for (std::size_t i = block.begin; i < block.end; ++i)
        expected[i] = static_cast<float>(values[i] < 0 ? -mean : mean);
    }
    CHECK(test::distance(round_trip(gw::Sign{}, values), expected) < 2e-6 * double{size});
  }
}

TEST_CASE("TwoBit comes near the least error of four levels, and is exact on four values that it can hold") {
  for (const float size : {1.0f, 1e-30f, 1e37f}) {
    const Floats values = scaled(test::normal(25'700, 9), size), decoded = round_trip(gw::TwoBit{}, values);
    double error = 0;
    for (std::size_t i = 0; i < values.size(); ++i)
      error += std::pow(double{(values[i] - decoded[i]) / size}, 2) / 25'700;
    CHECK(error == doctest::Approx(0.1175).epsilon(0.03).scale(0));  // Max, 1960.
  }
  Floats four;
  for (std::size_t i = 0; i < 300; ++i) four.push_back(std::array{0.75f, -0.75f, 0.75f, 5.0f, -5.0f}[i % 5]);
  CHECK(round_trip(gw::TwoBit{}, four) == four);
}

TEST_CASE("TileTopK keeps its share of each tile, however small the values there") {
  const Floats values{1, -9, 8, 9, 0, 1e-9f, -2e-9f, 0, 5, 5, 5, 5, -3, 4};
  CHECK(round_trip(gw::TileTopK{0.5, 4}, values) ==
        Floats{0, -9, 0, 9, 0, 1e-9f, -2e-9f, 0, 5, 5, 0, 0, 0, 4});
  gw::Host threaded;
  threaded.set_threads(3);
  const Floats many = test::normal(200'000, 1);
  const gw::TileTopK codec{0.01, 3000};
  Bytes message(codec.max_bytes(many.size()));
  codec.encode(threaded, many, message, 1);
  CHECK(message == encode(codec, many));
}

TEST_CASE("Dgc keeps the ceiling of its share, and more during each stage of its warm-up") {
  CHECK(gw::Dgc{}.max_kept(1000) == 1);
  CHECK(gw::Dgc{}.max_kept(1001) == 2);
  CHECK(gw::Dgc{.ratio = 0.07}.max_kept(100) == 7);
  CHECK(gw::Dgc{.warm_up_steps = 10}.at_step(1).max_kept(10'000) == 3163);
  CHECK(gw::Dgc{.warm_up_steps = 10}.at_step(8).max_kept(10'000) == 32);
}

TEST_CASE("messages are as small as promised") {
  const Floats values = test::normal(25'600, 6);
  const auto above =
      static_cast<std::size_t>(std::ranges::count_if(values, [](float x) { return std::abs(x) >= 3; }));
  const std::size_t scales = 400;
  CHECK(encode(gw::Dense{}, values).size() == 102'400);
  CHECK(encode(gw::Bf16{}, values).size() == 51'200);
  CHECK(encode(gw::Fp16{}, values).size() == 51'200 + scales);
  CHECK(encode(gw::Quantize<8>{}, values).size() == 25'600 + scales);
  CHECK(encode(gw::Quantize<4>{}, values).size() == 12'800 + scales);
  CHECK(encode(gw::Quantize<2>{}, values).size() == 6'400 + scales);
  CHECK(encode(gw::TwoBit{}, values).size() == 6'400 + scales);
  CHECK(encode(gw::Sign{}, values).size() == 3'200 + scales);
  const std::size_t indices = 4 * (48 + 21 + 3);  // Six low bits each, 655 high bits, and three groups.
  CHECK(encode(gw::TopK{.ratio = 0.01}, values).size() == 4 + indices + 256 * 4);
  CHECK(encode(gw::TopK{.ratio = 0.01} | gw::Fp16{}, values).size() == 4 + indices + 256 * 2 + 4);
  CHECK(encode(gw::Threshold{.tau = 3}, values).size() ==
        4 * (1 + gw::detail::IndexCode(above, values.size()).words() + above));
  CHECK(encode(gw::Threshold{.tau = 100}, values).size() == 4);
}

TEST_CASE("16-bit codecs keep their precision at any scale") {
  for (const float size : {1e-25f, 1e-9f, 1.0f, 1e9f, 1e37f}) {
    const Floats values = scaled(test::normal(1000, 7), size);
    const Floats fp16 = round_trip(gw::Fp16{}, values), bf16 = round_trip(gw::Bf16{}, values);
    int wrong = 0;
    for (std::size_t i = 0; i < values.size(); ++i) {
      wrong += std::abs(fp16[i] - values[i]) > std::abs(values[i]) * 0x1p-11f;
      wrong += std::abs(bf16[i] - values[i]) > std::abs(values[i]) * 0x1p-8f;
    }
    CHECK(wrong == 0);
  }
}

TEST_CASE("Quantize is within a level, unbiased, and exact on a constant") {
  for (const auto& [spec, levels] : {std::pair{"quantize:8", 127}, {"quantize:4", 7}, {"quantize:2", 1}}) {
    const gw::AnyCodec codec = gw::parse_codec(spec);
    Floats values = test::normal(256, 8, 0.2f);
    values[0] = 1;
    const double level = 1.0 / levels;
    constexpr int draws = 4000;
    test::Doubles mean(256);
    double worst = 0;
    for (int seed = 0; seed < draws; ++seed) {
      const Floats decoded = round_trip(codec, values, static_cast<std::uint64_t>(seed));
      worst = std::max(worst, test::distance(decoded, values));
      for (std::size_t i = 0; i < 256; ++i) mean[i] += double{decoded[i]} / draws;
    }
    CHECK(worst <= level * 1.001);
    CHECK(test::distance(mean, values) < 5 * 0.5 * level / std::sqrt(draws));  // Five standard deviations.
    CHECK(test::distance(round_trip(codec, Floats(100'000, -3.5f)), Floats(100'000, -3.5f)) <
          (test::has_subnormals ? 1e-30 : 1e-6));
  }
}

TEST_CASE("Quantize draws independently for neighbours and for blocks") {
  Floats values(256 * 400, 0.5f);
  for (std::size_t i = 0; i < values.size(); i += 256) values[i] = 1;
  const Floats coins = round_trip(gw::Quantize<2>{}, values);
  for (const std::size_t lag : {1UL, 2UL, 8UL, 64UL, 256UL}) {
    double alike = 0;
    for (std::size_t i = lag; i < coins.size(); ++i) alike += coins[i] == coins[i - lag] ? 1 : 0;
    CHECK(std::abs(alike / static_cast<double>(coins.size() - lag) - 0.5) < 0.01);
  }
}

TEST_CASE("TopK ranks by magnitude, gives ties to the lower index, and keeps at least one") {
  CHECK(round_trip(gw::TopK{.ratio = 0.33}, {1, -9, 3}) == Floats{0, -9, 0});
  CHECK(round_trip(gw::TopK{.ratio = 0.3}, Floats(10, 2)) == Floats{2, 2, 2, 0, 0, 0, 0, 0, 0, 0});
  CHECK(round_trip(gw::TopK{.ratio = 0.01}, {1, 2, 3, 7, 4, 5, 6}) == Floats{0, 0, 0, 7, 0, 0, 0});
  CHECK(round_trip(gw::TopK{.ratio = 1}, {1, 0, -2}) == Floats{1, 0, -2});
  CHECK(gw::TopK{.ratio = 0.01}.max_kept(149) == 1);
  CHECK(gw::TopK{.ratio = 0.01}.max_kept(150) == 2);
}

TEST_CASE("Threshold keeps magnitudes of at least tau") {
  CHECK(round_trip(gw::Threshold{.tau = 2}, {1.999f, 2, -2, -1, 5}) == Floats{0, 2, -2, 0, 5});
}

TEST_CASE("a chain encodes what its selector keeps") {
  const Floats values{0.1f, 1.001f, -3.003f, 0.2f};
  CHECK(round_trip(gw::TopK{.ratio = 0.5} | gw::Bf16{}, values) == Floats{0, 1, -3, 0});
  CHECK(round_trip(gw::TopK{.ratio = 0.5} | gw::Threshold{.tau = 2} | gw::Bf16{}, values) ==
        Floats{0, 0, -3, 0});
}

TEST_CASE("a sparse codec refuses more values than it can index") {
  test::check_error<gw::InvalidArgument>([] { static_cast<void>(gw::TopK{}.max_bytes(1UL << 32U)); },
                                         {"fewer than 2^32"});
}
