#pragma once

// What rank 0 prints, and writes as JSON.

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "settings.hpp"

namespace perf {

struct Timing {
  double seconds = 0;
  std::optional<std::int64_t> wrong;  ///< Elements, over all ranks. Nothing if they were not checked.
};

struct Row {
  std::size_t bytes = 0;
  std::size_t count = 0;
  std::string type;
  std::string op;  ///< Or the codec.
  int root = -1;
  double bus_factor = 1;
  std::optional<Timing> out_of_place, in_place;
};

struct Advice {
  std::string codec;
  double exchange_ms = 0;
  double bytes = 0;  ///< Per rank and step.
  double fixed_ms =
      0;  ///< The part of the exchange that does not grow with the model, such as its round trips.
};

/// In the words of gradwire-lm's flags.
struct StrategyAdvice {
  std::string strategy, codec;
  std::int64_t period = 1, delay = 0, fragments = 1;
};

struct LinkSpeed {
  double bytes_per_second = 0;
  double seconds_per_message = 0;
  double round_trip_seconds = 0;  ///< Between rank 0 and the farthest rank.
};

void print_head(const Settings& settings, int ranks);
void print_row(const Settings& settings, const Row& row);
/// Returns the number of wrong elements.
std::int64_t finish_sweep(const Settings& settings, int ranks, const std::vector<Row>& rows);

/// `advice` has "none" first.
void report_advice(const Settings& settings, int ranks, LinkSpeed link, std::vector<Advice> advice,
                   const std::optional<StrategyAdvice>& strategy);

/// Throws now what writing the JSON file would throw after all the work. It leaves an old file as it is.
void require_writable(const Settings& settings);

}  // namespace perf
