#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "gradwire/core/algorithms.hpp"
#include "gradwire/strategy/server/coder.hpp"

namespace gradwire::detail {

/// The parts of a push's payload.
struct PushPayload {
  std::span<std::uint8_t> used;  ///< Holds 1 for each tensor that has a gradient.
  std::span<float> probe;        ///< A sample of an elastic worker's own weights.
  std::span<std::byte> message;
  std::size_t head_bytes;  ///< The number of bytes before `message`.
};

/// The layout and the coders of the payloads for one shard, which workers and the server both know.
template <Real T>
class ShardFormat {
 public:
  GRADWIRE_COLD ShardFormat(const ServerConfig& config, int server)
      : range(config.shard(server)),
        push(config.codec, config, range),
        pull(config.options.pull_codec.value_or(Dense{}), config, range),
        layout_(&config.layout),
        tensors_(config.layout.tensors.size()),
        sends_probe_(config.elastic),
        workers_(static_cast<std::size_t>(config.workers)) {
    // The probe takes one weight from each of `count` equal stretches, at a random place, so that it cannot
    // line up with the stride of a matrix.
    const std::size_t count =
        std::min(range.size(), ceil_div(probe_length, static_cast<std::size_t>(config.servers())));
    for (std::size_t i = 0; i < count; ++i) {
      const Range stretch = Partition{range.size(), static_cast<int>(count)}[static_cast<int>(i)];
      probed_.push_back(stretch.begin + mix64(i) % stretch.size());
    }
  }

  /// A server counts its updates, its largest rate, and for each tensor its updates and product of momenta.
  [[nodiscard]] std::size_t counter_count() const { return 2 + 2 * tensors_; }

  GRADWIRE_COLD [[nodiscard]] std::size_t max_payload_bytes() const {
    return std::max({head_bytes() + push.max_bytes(), pull.max_bytes(), range.size() * sizeof(T),
                     counter_count() * sizeof(double), workers_});
  }

  [[nodiscard]] PushPayload split_push(std::span<std::byte> payload) const {
    if (payload.size() < head_bytes()) refuse_message(payload, range.size());
    return {elements_in<std::uint8_t>(payload.subspan(probe_bytes(), tensors_)),
            elements_in<float>(payload.first(probe_bytes())), payload.subspan(head_bytes()), head_bytes()};
  }

  /// Adds `weight` times a push to the shard's `values`. Unused tensors are left out, since a codec need not
  /// decode their zeros as zeros. Returns the number of values that the codec has kept.
  std::size_t add_push(Host& host, const PushPayload& pushed, std::int64_t step, T weight,
                       std::span<T> values) const {
    if (!contains(pushed.used, 0)) return push.decode_add(host, pushed.message, step, weight, values);
    const auto sums = host.scratch<T>(values.size());
    convert<T>(host, values, sums.span());
    const std::size_t kept = push.decode_add(host, pushed.message, step, weight, sums.span());
    for (std::size_t i = 0; i < pushed.used.size(); ++i) {
      const Range part = range.offsets_of(layout_->tensors[i].range);
      if (pushed.used[i] != 0) convert<T>(host, part.of(sums.span()), part.of(values));
    }
    return kept;
  }

  /// A probe is a small sample of the shard's weights, from which servers estimate distances between workers.
  [[nodiscard]] std::size_t probe_count() const { return probed_.size(); }
  void take_probe(std::span<const T> weights, std::span<float> probe) const {
    for (std::size_t i = 0; i < probed_.size(); ++i) probe[i] = static_cast<float>(weights[probed_[i]]);
  }

  Range range;
  Coder<T> push, pull;

 private:
  static constexpr std::size_t probe_length = 1024;

  [[nodiscard]] std::size_t probe_bytes() const { return sends_probe_ ? probed_.size() * sizeof(float) : 0; }
  [[nodiscard]] std::size_t head_bytes() const { return round_up(probe_bytes() + tensors_, cache_line); }

  const FlatLayout* layout_;
  std::size_t tensors_;
  bool sends_probe_;
  std::size_t workers_;
  std::vector<std::size_t> probed_;
};

}  // namespace gradwire::detail
