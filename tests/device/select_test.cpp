#include <algorithm>
#include <gradwire/device/host.hpp>
#include <map>
#include <numeric>

#include "support/checks.hpp"

using test::Floats;
using Indices = std::vector<std::uint32_t>;

namespace {

/// Inputs that mislead a sample, overfill the candidates, or are all ties.
std::map<std::string, Floats> awkward_inputs(std::size_t count) {
  std::map<std::string, Floats> inputs;
  const auto add = [&](const std::string& name, auto value_at) {
    for (std::size_t i = 0; i < count; ++i) inputs[name].push_back(static_cast<float>(value_at(i)));
  };
  const Floats noise = test::normal(count, count);
  add("normal", [&](std::size_t i) { return noise[i]; });
  add("zeros", [](std::size_t /*i*/) { return 0; });
  add("ties", [](std::size_t i) { return i % 2 == 0 ? 3 : -3; });
  add("few values", [&](std::size_t i) { return std::round(noise[i]); });
  add("rising", [](std::size_t i) { return i; });
  add("falling", [&](std::size_t i) { return count - i; });
  add("one spike", [&](std::size_t i) { return i == count - 1 ? -3e38f : 0; });
  add("periodic", [&](std::size_t i) { return i % 128 == 0 ? 100 * noise[i] : noise[i]; });
  // Large just where the sample looks, so that its estimate is too high.
  add("hostile", [&](std::size_t i) {
    return i % 128 == (gw::detail::mix64(i / 128) >> 57U) ? 1000 + noise[i] : noise[i];
  });
  return inputs;
}

}  // namespace

TEST_CASE("select_largest equals a stable sort by magnitude") {
  for (const std::size_t count : {1UL, 7UL, 100UL, 5000UL, 102'400UL}) {
    for (const auto& input : awkward_inputs(count)) {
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
  for (const auto& input : awkward_inputs(1003)) {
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
