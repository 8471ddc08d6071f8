#pragma once

#include <gradwire/core/random.hpp>
#include <map>

#include "support/checks.hpp"

namespace test {

/// Inputs that mislead a sample, overfill the candidates, or are all ties.
inline std::map<std::string, Floats> awkward_inputs(std::size_t count) {
  std::map<std::string, Floats> inputs;
  const auto add = [&](const std::string& name, auto value_at) {
    for (std::size_t i = 0; i < count; ++i) inputs[name].push_back(static_cast<float>(value_at(i)));
  };
  const Floats noise = normal(count, count);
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

}  // namespace test
