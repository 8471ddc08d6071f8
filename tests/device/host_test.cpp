#include <gradwire/device/arithmetic.hpp>
#include <gradwire/device/host.hpp>
#include <gradwire/device/stream_copy.hpp>
#include <numeric>

#include "support/checks.hpp"

using gw::detail::read_only;
using test::Floats;

namespace {

template <class T>
struct Everything {
  template <class V>
  GRADWIRE_INLINE void operator()(const V& x, const V& y, V& out) const {
    out = gw::select(x < y, gw::sqrt(gw::abs(x)), -y) +
          gw::sign(x) * gw::max(x, y) / (2 + gw::abs(gw::min(x, y)));
    out += gw::select((x > 0 && y > 0) || !(x > -1), T{1}, gw::max(T{0}, x) + gw::min(T{0}, y));
  }
};

/// Kept out of line on purpose, and it takes its packs by value.
struct NotInlined {
  template <class V>
  [[gnu::noinline]] static V twice(V x) {
    return x + x;
  }
  template <class V>
  [[gnu::noinline]] void operator()(V x, V& out) const {
    out = gw::sqrt(twice(x));
  }
};

struct PlusOne {
  template <class V>
  GRADWIRE_INLINE V operator()(const V& x) const {
    return x + 1;
  }
};

}  // namespace

TEST_CASE("the tuned instruction set is chosen where it exists") {
#if defined(__aarch64__)
  CHECK(gw::Host().isa() == gw::Isa::neon);
  const gw::Isa foreign = gw::Isa::avx2;
#else
  CHECK((gw::Host().isa() == gw::Isa::avx2) ==
        (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")));
  const gw::Isa foreign = gw::Isa::neon;
#endif
  test::check_error<gw::InvalidArgument>([&] { static_cast<void>(gw::Host(foreign)); },
                                         {std::string(to_string(foreign))});
}

TEST_CASE_TEMPLATE("for_each gives what the formula gives on single values, and stays inside its spans", T,
                   float, double) {
  for (const gw::Isa isa : test::instruction_sets()) {
    for (const std::size_t count : {0UL, 1UL, 7UL, 8UL, 9UL, 127UL, 256UL, 1031UL, 10'007UL}) {
      const Floats first = test::normal(count + 1, 1), second = test::normal(count + 1, 2);
      std::vector<T> x(first.begin(), first.end()), y(second.begin(), second.end()), out(count + 2, 42);
      x.back() = 0;
      std::vector<T> expected = out;
      for (std::size_t i = 1; i <= count; ++i) Everything<T>{}(x[i], y[i], expected[i]);
      gw::Host(isa).for_each<T>(Everything<T>{}, read_only(std::span(x).subspan(1)),
                                read_only(std::span(y).subspan(1)), std::span(out).subspan(1, count));
      CHECK(test::distance(out, expected) <= 16 * double{std::numeric_limits<T>::epsilon()});
    }
  }
}

TEST_CASE("an element's result does not depend on its place") {
  for (const gw::Isa isa : test::instruction_sets()) {
    const Floats x(21, 0.3f), y(21, -1.7f);
    Floats out(21);
    gw::Host(isa).for_each(Everything<float>{}, std::span(x), std::span(y), std::span(out));
    CHECK(test::same_bits(out, Floats(21, out[0])));
  }
}

TEST_CASE("a formula that is not inlined is right too") {
  for (const gw::Isa isa : test::instruction_sets()) {
    const Floats x{0, 2, 8, 18, 32, 50, 72, 98, 128};
    Floats out(9);
    gw::Host(isa).for_each(NotInlined{}, std::span(x), std::span(out));
    CHECK(test::distance(out, Floats{0, 2, 4, 6, 8, 10, 12, 14, 16}) < 1e-5);
  }
}

TEST_CASE("sum counts each element once, and no padding") {
  for (const gw::Isa isa : test::instruction_sets()) {
    for (const std::size_t count : {0UL, 1UL, 5UL, 8UL, 259UL, 4096UL, 100'003UL}) {
      Floats values(count);
      for (std::size_t i = 0; i < count; ++i) values[i] = static_cast<float>(i % 13);
      const double expected = std::accumulate(values.begin(), values.end(), static_cast<double>(count));
      CHECK(gw::Host(isa).sum(PlusOne{}, read_only(std::span(values))) == expected);
      CHECK(gw::Host(isa).sum<double>(PlusOne{}, read_only(std::span(values))) == expected);
    }
  }
}

TEST_CASE("spans of different length are refused") {
  const Floats x(3);
  Floats out(4);
  test::check_error<gw::InvalidArgument>(
      [&] { gw::Host().for_each(NotInlined{}, std::span(x), std::span(out)); },
      {"different length: 3 and 4"});
}

TEST_CASE_TEMPLATE("packs convert 16-bit floats as single values do", T, gw::Half, gw::BFloat16) {
  std::vector<T> codes;
  Floats floats;
  for (std::uint32_t i = 0; i < 0x10000; ++i) {
    codes.push_back(std::bit_cast<T>(static_cast<std::uint16_t>(i)));
    for (const std::uint32_t low : {0U, 0xfffU, 0x1000U, 0x3000U, 0x8000U, 0x8001U})
      floats.push_back(test::float_with(i << 16U | low));
  }
  const auto same = [](float a, float b) {
    return test::is_nan(a) ? test::is_nan(b) : gw::to_bits(a) == gw::to_bits(b);
  };
  const auto copy = [](const auto& from, auto& to) { to = from; };
  for (const gw::Isa isa : test::instruction_sets()) {
    Floats wide(codes.size());
    std::vector<T> narrow(floats.size());
    gw::Host(isa).for_each(copy, read_only(std::span(codes)), std::span(wide));
    gw::Host(isa).for_each(copy, read_only(std::span(floats)), std::span(narrow));
    CHECK(std::equal(wide.begin(), wide.end(), codes.begin(), same));
    CHECK(std::equal(narrow.begin(), narrow.end(), floats.begin(),
                     [&](T a, float b) { return same(a, T(b)); }));
  }
}

TEST_CASE("the sum of squares is right over the whole range of float, and shows what is not finite") {
  for (const gw::Isa isa : test::instruction_sets()) {
    const auto squares = [&](const Floats& values) {
      return gw::detail::sum_of_squares(gw::Host(isa), std::span(values));
    };
    for (const float size : {1e-30f, 1.0f, 3e38f}) {
      CHECK(squares(Floats(100, size)) / (100 * double{size} * double{size}) ==
            doctest::Approx(1).epsilon(1e-6));
    }
    CHECK(squares(Floats(100, 0)) == 0);
    CHECK(!gw::detail::is_finite(squares({1, test::nan(), 1})));
    CHECK(!gw::detail::is_finite(squares({1, 1, test::infinity()})));
  }
}

TEST_CASE("scratch memory nests, and is reused") {
  gw::Host host;
  const float* first = nullptr;
  for (int round = 0; round < 2; ++round) {
    const auto outer = host.scratch<float>(100);
    const auto inner = host.scratch<float>(100);
    CHECK(!gw::detail::overlap(std::as_bytes(outer.span()), std::as_bytes(inner.span())));
    if (round == 1) CHECK(outer.span().data() == first);
    first = outer.span().data();
  }
}

TEST_CASE("a copy past the cache is a copy, at every offset between two pages") {
  std::vector<std::byte> from(5000), to(10'000);
  for (std::size_t i = 0; i < from.size(); ++i) from[i] = static_cast<std::byte>(1 + i % 251);
  for (std::size_t offset = 0; offset < 4200; offset += 97) {
    for (const std::size_t bytes : {1UL, 63UL, 64UL, 200UL, 5000UL}) {
      std::vector<std::byte> expected(to.size());
      std::memcpy(&expected[offset], from.data(), bytes);
      gw::Host::zero(to);
      gw::detail::stream_copy(std::span(from).first(bytes), &to[offset]);
      CHECK((to == expected));
    }
  }
}
