#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <ranges>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "gradwire/comm/packets.hpp"
#include "gradwire/train/reports.hpp"

namespace gradwire {
namespace detail {

/// Returns the chance that a positive outscores a negative, with ties as halves. It sorts both arrays.
GRADWIRE_COLD inline double area_under_roc(std::span<double> positives, std::span<double> negatives) {
  const auto unordered = [](double score) { return is_nan(score); };
  if (positives.empty() || negatives.empty() || std::ranges::any_of(positives, unordered) ||
      std::ranges::any_of(negatives, unordered))
    return not_a_number();
  std::sort(positives.begin(), positives.end());
  std::sort(negatives.begin(), negatives.end());
  std::uint64_t halves = 0;
  std::size_t below = 0, not_above = 0;
  for (const double score : positives) {
    while (below < negatives.size() && negatives[below] < score) ++below;
    while (not_above < negatives.size() && negatives[not_above] <= score) ++not_above;
    halves += below + not_above;
  }
  return static_cast<double>(halves) / 2 / static_cast<double>(positives.size()) /
         static_cast<double>(negatives.size());
}

/// One rank's data for a group of metrics, and the function that computes their values from all ranks' data.
struct MetricPart {
  Packet own;
  NamedValues (*summarize)(std::span<Packet> by_rank);
};

/// Gives all ranks the values of each part. One gather to rank 0 and one broadcast carry all parts together.
template <std::size_t N>
GRADWIRE_COLD std::array<NamedValues, N> reduce_metrics(AnyBackend& world, std::array<MetricPart, N> parts) {
  Packet own, result;
  for (MetricPart& part : parts) own.put_all(part.own.bytes());
  world.jointly([&] {
    std::vector<Packet> gathered = gather_packets(world, "metrics", own);
    result = {};
    world.channel().run("metrics", [&] {
      if (gathered.empty()) return;
      for (const MetricPart& part : parts) {
        std::vector<Packet> by_rank;
        by_rank.reserve(gathered.size());
        for (Packet& packet : gathered) by_rank.emplace_back(packet.take_all());
        const NamedValues values = part.summarize(by_rank);
        result.put(std::uint64_t{values.size()});
        for (const auto& [name, value] : values) {
          result.put_all(name);
          result.put(value);
        }
      }
    });
    result = broadcast_packet(world, "metrics", result);
  });
  std::array<NamedValues, N> all;
  for (NamedValues& values : all) {
    for (auto left = result.take<std::uint64_t>(); left > 0; --left) {
      const std::string name = result.take_all();
      values[name] = result.take<double>();
    }
  }
  return all;
}

/// Fills the fields of `Metrics` from the values "samples", "loss" and "accuracy".
inline Metrics metrics_of(NamedValues values) {
  const auto value = [&](const char* name) { return values.contains(name) ? values.at(name) : 0; };
  Metrics metrics{static_cast<std::int64_t>(value("samples")), value("loss"), value("accuracy")};
  metrics.values = std::move(values);
  return metrics;
}

}  // namespace detail

/// Whether `label` is among the `k` classes with the highest scores. Ties go to the lower class, and NaN
/// beats all, so a model that has diverged is never right.
template <std::ranges::random_access_range Scores>
bool in_top(Count k, const Scores& scores, Count label) {
  if (label < 0 || label >= std::ranges::ssize(scores)) {
    throw InvalidArgument(detail::text("in_top got the label ", std::int64_t{label}, " for ",
                                       std::ranges::ssize(scores), " classes."));
  }
  const auto score = [&](std::int64_t i) { return static_cast<double>(std::ranges::begin(scores)[i]); };
  const double own = score(label);
  std::int64_t ahead = 0;
  for (std::int64_t i = 0; i < std::ranges::ssize(scores); ++i)
    ahead += detail::is_nan(score(i)) || score(i) > own || (score(i) == own && i < label) ? 1 : 0;
  return ahead < k && !detail::is_nan(own);
}

/// Metrics by name, which come out as if one rank had seen all samples. Ranks may have different names.
class Tally {
 public:
  /// Adds to a mean. `value` is itself the mean over `samples`.
  void add(std::string_view name, double value, Count samples = 1) {
    if (samples <= 0) return;
    Entry& entry = find(name, Kind::mean);
    entry.sum += value * static_cast<double>(samples);
    entry.samples += static_cast<double>(samples);
  }

  /// Adds to a sum.
  void count(std::string_view name, double amount = 1) { find(name, Kind::sum).sum += amount; }

  /// Adds a sample to an area under the ROC curve, which is NaN until there are positives and negatives. The
  /// tally keeps every score.
  void add_auc(std::string_view name, double score, bool positive) {
    Entry& entry = find(name, Kind::auc);
    (positive ? entry.positives : entry.negatives).push_back(score);
  }

  void merge(const Tally& other) {
    for (const auto& [name, entry] : other.entries_) merge(name, entry);
  }

  /// All ranks call this together. The fields of the result are the values "samples", "loss" and "accuracy".
  GRADWIRE_COLD [[nodiscard]] Metrics over_all_ranks(AnyBackend& world) const {
    return detail::metrics_of(detail::reduce_metrics(world, std::array{part()})[0]);
  }

  // For gradwire's own use.

  [[nodiscard]] detail::MetricPart part() const { return {packed(), summary_of}; }

  [[nodiscard]] detail::Packet packed() const {
    detail::Packet packet;
    for (const auto& [name, entry] : entries_) {
      packet.put_all(name);
      packet.put(entry.kind);
      packet.put(entry.sum);
      packet.put(entry.samples);
      packet.put_all(entry.positives);
      packet.put_all(entry.negatives);
    }
    return packet;
  }

  /// Merges the entries that are left in `packet` into this tally.
  void unpack(detail::Packet& packet) {
    using Scores = std::vector<double>;
    while (!packet.exhausted()) {
      const std::string name = packet.take_all();
      merge(name, {packet.take<Kind>(), packet.take<double>(), packet.take<double>(),
                   packet.take_all<Scores>(), packet.take_all<Scores>()});
    }
  }

 private:
  enum class Kind : std::uint8_t { mean, sum, auc };

  struct Entry {
    Kind kind;
    double sum = 0, samples = 0;  ///< Doubles count exactly up to 2^53.
    std::vector<double> positives{}, negatives{};
  };

  Entry& find(std::string_view name, Kind kind) {
    auto found = entries_.find(name);
    if (found == entries_.end()) found = entries_.emplace(name, Entry{kind}).first;
    if (found->second.kind == kind) return found->second;
    throw InvalidArgument(detail::text("the metric ", detail::in_quotes(name),
                                       " was given to two of add, count and add_auc. Use two names."));
  }

  void merge(std::string_view name, const Entry& more) {
    Entry& entry = find(name, more.kind);
    entry.sum += more.sum;
    entry.samples += more.samples;
    entry.positives.insert(entry.positives.end(), more.positives.begin(), more.positives.end());
    entry.negatives.insert(entry.negatives.end(), more.negatives.begin(), more.negatives.end());
  }

  static NamedValues summary_of(std::span<detail::Packet> packets) {
    Tally all;
    for (detail::Packet& packet : packets) all.unpack(packet);
    NamedValues values;
    for (auto& [name, entry] : all.entries_) {
      values[name] = entry.kind == Kind::mean ? entry.sum / entry.samples : entry.sum;
      if (entry.kind == Kind::auc) values[name] = detail::area_under_roc(entry.positives, entry.negatives);
    }
    return values;
  }

  std::map<std::string, Entry, std::less<>> entries_;
};

}  // namespace gradwire
