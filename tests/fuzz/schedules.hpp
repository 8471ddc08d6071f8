#pragma once

#include "../../examples/common/choices.hpp"
#include "fuzz/target.hpp"

namespace fuzz {

/// A schedule's spec is refused with a reason, or gives factors.
inline constexpr Target schedule{
    [] {
      return Seeds{"constant:2",         "Cosine:0.1 * warmup:2:0.5", "polynomial:2:0.1",
                   "exponential:0.9:2",  "multistep:1,2.5:0.5",       "restarts:2:3",
                   "restarts-at:1,4:0.5"};
    },
    [](std::string_view input) {
      train::Settings settings;
      settings.loss_scale = "none";
      settings.schedule = input;
      try {
        const gw::Schedule factor = train::trainer_options(settings).schedule;
        require(input.empty() != static_cast<bool>(factor), "a spec has given no schedule");
        for (const double at : {0.0, 2.5, 1e6}) {
          if (factor) factor(at, 10);
        }
      } catch (const std::runtime_error& error) {
        require(std::string_view(error.what()).starts_with("--schedule has") ||
                    dynamic_cast<const gw::InvalidArgument*>(&error) != nullptr,
                "an error names no cause");
      }
    }};

}  // namespace fuzz
