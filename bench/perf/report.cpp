#include "report.hpp"

#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <fstream>
#include <iomanip>
#include <iostream>
#include <nlohmann/json.hpp>
#include <system_error>

namespace perf {
namespace {

using Json = nlohmann::ordered_json;
using std::setw;

void require_good(const std::ofstream& file, const Settings& settings) {
  if (!file) throw std::system_error(errno, std::generic_category(), "cannot write " + settings.json);
}

bool writes_a_file(const Settings& settings) { return !settings.json.empty() && settings.json != "-"; }

/// Where the table goes.
std::ostream& screen(const Settings& settings) { return settings.json == "-" ? std::cerr : std::cout; }

Json report_strategy(std::ostream& out, const std::optional<StrategyAdvice>& advice) {
  if (!advice) {
    out << "# No strategy is advised: a step is too short to hide an exchange behind.\n";
    return nullptr;
  }
  out << "# Advised: --strategy " << advice->strategy << " --compress " << advice->codec;
  if (advice->period > 1)
    out << " --period " << advice->period << " --delay " << advice->delay << " --fragments "
        << advice->fragments;
  out << '\n';
  if (advice->period > 75) out << "# So long a period suits only a run of many thousand steps.\n";
  return {{"strategy", advice->strategy},
          {"codec", advice->codec},
          {"period", advice->period},
          {"delay", advice->delay},
          {"fragments", advice->fragments}};
}

void write(const Settings& settings, const Json& json) {
  if (settings.json == "-") std::cout << json.dump(2) << std::endl;
  if (!writes_a_file(settings)) return;
  std::ofstream file(settings.json);
  file << json.dump(2) << std::endl;
  require_good(file, settings);
}

double algorithm_bandwidth(const Row& row, const Timing& timing) {
  return static_cast<double>(row.bytes) / timing.seconds / 1e9;
}

void print_half(std::ostream& out, const Row& row, const std::optional<Timing>& timing) {
  if (!timing) {
    out << setw(11) << "N/A" << setw(8) << "N/A" << setw(8) << "N/A" << setw(8) << "N/A";
    return;
  }
  const double bandwidth = algorithm_bandwidth(row, *timing);
  out << ' ' << setw(10) << 1e6 * timing->seconds << ' ' << setw(7) << bandwidth << ' ' << setw(7)
      << bandwidth * row.bus_factor << ' ' << setw(7)
      << (timing->wrong ? std::to_string(*timing->wrong) : "N/A");
}

Json half_of(const Row& row, const std::optional<Timing>& timing) {
  if (!timing) return nullptr;
  const double bandwidth = algorithm_bandwidth(row, *timing);
  return {{"time_us", 1e6 * timing->seconds},
          {"algbw", bandwidth},
          {"busbw", bandwidth * row.bus_factor},
          {"wrong", timing->wrong ? Json(*timing->wrong) : Json()}};
}

}  // namespace

void require_writable(const Settings& settings) {
  if (!writes_a_file(settings)) return;
  const bool existed = std::filesystem::exists(std::filesystem::symlink_status(settings.json));
  require_good(std::ofstream(settings.json, std::ios::app), settings);
  if (!existed) std::filesystem::remove(settings.json);
}

void print_head(const Settings& settings, int ranks) {
  screen(settings) << "# gradwire-perf " << settings.collective << " on " << settings.backend << ", " << ranks
                   << " ranks. Warm-up iterations: " << settings.warm_up << ", timed: " << settings.iterations
                   << ", calls in each: " << settings.aggregated << ", checks: " << settings.checks << R"(
#
#                                                                  out-of-place                         in-place
#       size         count      type            redop    root       time   algbw   busbw  #wrong       time   algbw   busbw  #wrong
#        (B)    (elements)                                          (us)  (GB/s)  (GB/s)               (us)  (GB/s)  (GB/s)
)";
}

void print_row(const Settings& settings, const Row& row) {
  std::ostream& out = screen(settings);
  out << std::fixed << std::setprecision(2) << setw(12) << row.bytes << ' ' << setw(13) << row.count << ' '
      << setw(9) << row.type << ' ' << setw(16) << row.op << ' ' << setw(7) << row.root;
  print_half(out, row, row.out_of_place);
  print_half(out, row, row.in_place);
  out << std::endl;
}

std::int64_t finish_sweep(const Settings& settings, int ranks, const std::vector<Row>& rows) {
  std::int64_t wrong = 0;
  double bus = 0;
  double timings = 0;
  Json results = Json::array();
  for (const Row& row : rows) {
    for (const auto& timing : {row.out_of_place, row.in_place}) {
      if (!timing) continue;
      wrong += timing->wrong.value_or(0);
      bus += algorithm_bandwidth(row, *timing) * row.bus_factor;
      ++timings;
    }
    results.push_back({{"size", row.bytes},
                       {"count", row.count},
                       {"type", row.type},
                       {"redop", row.op},
                       {"root", row.root},
                       {"out_of_place", half_of(row, row.out_of_place)},
                       {"in_place", half_of(row, row.in_place)}});
  }
  const char* verdict = wrong == 0 ? "OK" : "FAILED";
  screen(settings) << "# Out of bounds values : " << wrong << ' '
                   << (settings.checks == 0 ? "(not checked)" : verdict)
                   << "\n# Avg bus bandwidth    : " << std::setprecision(4) << bus / timings << "\n#\n";
  write(settings, {{"collective", settings.collective},
                   {"backend", settings.backend},
                   {"ranks", ranks},
                   {"results", results}});
  return wrong;
}

void report_advice(const Settings& settings, int ranks, LinkSpeed link, std::vector<Advice> advice,
                   const std::optional<StrategyAdvice>& strategy) {
  const double dense_ms = settings.step_ms + advice.front().exchange_ms;
  std::ranges::stable_sort(advice, {}, &Advice::exchange_ms);
  std::ostream& out = screen(settings);
  out << std::fixed << std::setprecision(2) << "# Measured on " << settings.backend << " with " << ranks
      << " ranks: " << 8 * link.bytes_per_second / 1e9 << " Gbit/s from each, "
      << 1e6 * link.seconds_per_message << " us per message, a round trip of "
      << 1e3 * link.round_trip_seconds << " ms.\n";
  if (settings.model_ranks) {
    out << "# A MODEL, not a measurement, of " << *settings.model_ranks
        << " ranks that each have such a link: codec time + bytes / rate + messages x their cost + round "
           "trips.\n";
  }
  out << "# " << settings.parameters << " parameters, and " << settings.step_ms
      << " ms a step besides the exchange, without overlap.\n"
      << "#            codec     step (ms)  exchange (ms)   sent (MB)  against dense\n";
  Json results = Json::array();
  for (const Advice& each : advice) {
    const double step_ms = settings.step_ms + each.exchange_ms;
    out << setw(18) << each.codec << ' ' << setw(13) << step_ms << ' ' << setw(14) << each.exchange_ms << ' '
        << setw(11) << each.bytes / 1e6 << ' ' << setw(13) << dense_ms / step_ms << "x\n";
    results.push_back({{"codec", each.codec},
                       {"step_ms", step_ms},
                       {"exchange_ms", each.exchange_ms},
                       {"bytes_sent", each.bytes},
                       {"speedup", dense_ms / step_ms}});
  }
  const double best = dense_ms / (settings.step_ms + advice.front().exchange_ms);
  const bool pays = best >= 1.05;
  if (pays) {
    out << "# Compression pays: " << advice.front().codec << " makes a step " << best
        << " times as fast. What it does to accuracy is not measured here.\n";
  } else {
    out << "# Compression does not pay: no codec makes a step 5% faster.\n";
  }
  const Json chosen = report_strategy(out, strategy);
  write(settings, {{"backend", settings.backend},
                   {"measured_ranks", ranks},
                   {"ranks", settings.model_ranks.value_or(ranks)},
                   {"model", settings.model_ranks.has_value()},
                   {"parameters", settings.parameters},
                   {"bytes_per_second", link.bytes_per_second},
                   {"seconds_per_message", link.seconds_per_message},
                   {"round_trip_seconds", link.round_trip_seconds},
                   {"pays", pays},
                   {"advice", chosen},
                   {"results", results}});
}

}  // namespace perf
