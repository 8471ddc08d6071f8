#include <algorithm>
#include <gradwire/device/host.hpp>
#include <numeric>

#include "support/awkward.hpp"

using test::Floats;
using Indices = std::vector<std::uint32_t>;

TEST_CASE("select_largest equals a stable sort by magnitude") {
  for (const std::size_t count : {1UL, 7UL, 100UL, 5000UL, 102'400UL}) {
    for (const auto& input : test::awkward_inputs(count)) {
      const Floats& values = input.second;
      Indices order(count);
      std::iota(order.begin(), order.end(), 0);
      std::ranges::stable_sort(order, std::greater{}, [&](std::uint32_t i) { return std::abs(values[i]); });
      for (const std::size_t k : {std::size_t{1}, count / 100 + 1, count / 2 + 1, count}) {
        Indices expected(order.begin(), order.begin() + static_cast<std::ptrdiff_t>(k));
        std::ranges::sort(expected);
        for (const gw::Isa isa : test::instruction_sets()) {
          INFO(input.first, ": ", k, " of ", count, " on ", to_string(isa));
          Indices indices(k);
          Floats kept(k);
          gw::Host(isa).select_largest(values, indices, kept);
          CHECK(indices == expected);
          CHECK(std::equal(kept.begin(), kept.end(), expected.begin(),
                           [&](float x, std::uint32_t i) { return x == values[i]; }));
        }
      }
    }
  }
}

TEST_CASE("select_at_least keeps what reaches the bar, and no zero") {
  for (const auto& input : test::awkward_inputs(1003)) {
    for (const float least : {0.0f, 1.0f, 3.0f}) {
      Indices expected;
      for (std::uint32_t i = 0; i < 1003; ++i) {
        if (std::abs(input.second[i]) >= least && input.second[i] != 0) expected.push_back(i);
      }
      for (const gw::Isa isa : test::instruction_sets()) {
        Indices indices(1003);
        Floats kept(1003);
        indices.resize(gw::Host(isa).select_at_least(input.second, least, indices, kept));
        CHECK_MESSAGE(indices == expected, input.first);
      }
    }
  }
}
