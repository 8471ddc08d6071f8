#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "gradwire/core/algorithms.hpp"
#include "gradwire/strategy/server/push_scheduler.hpp"
#include "gradwire/strategy/server/shard_format.hpp"

namespace gradwire::detail {

/// Tracks which weights each worker holds, and brings the workers up to date.
template <Real T>
class WorkerCopies {
 public:
  /// `weights` is the server's own array. Call `restore` for each worker before anything else.
  GRADWIRE_COLD WorkerCopies(const ServerConfig& config, const ShardFormat<T>& format,
                             std::span<const T> weights)
      : format_(&format),
        weights_(weights),
        copies_(static_cast<std::size_t>(config.workers)),
        server_probe_(format.probe_count()) {
    for (Copy& copy : copies_) {
      if (config.tracks_workers()) copy.whole = allocate_on_host<T>(weights.size());
      copy.probe.resize(server_probe_.size());
    }
  }

  void weights_have_changed() {
    for (Copy& copy : copies_) copy.current = false;
  }

  /// Returns the server's copy of a worker's weights, which is empty unless `ServerConfig::tracks_workers`.
  [[nodiscard]] std::span<T> of(int worker) { return at(worker).whole.span(); }
  [[nodiscard]] std::span<float> probe_of(int worker) { return at(worker).probe; }

  /// Puts the weights, or their coded change, into the reply, unless the worker has them already.
  void send(Host& host, int worker, Rpc& rpc, std::uint64_t seed) {
    Copy& copy = at(worker);
    if (copy.current) return;
    const bool compresses = format_->pull.lossy() > 0 && !rpc.request.exact;
    if (const auto bytes = compresses ? encode_change(host, copy, rpc.room.span(), seed) : std::nullopt) {
      rpc.reply.weights = WeightsPayload::change;
      rpc.reply.bytes = *bytes;
      return;
    }
    Host::copy(std::as_bytes(weights_), rpc.room.span());
    rpc.reply.weights = WeightsPayload::exact;
    rpc.reply.bytes = weights_.size_bytes();
    note_exact(worker);
  }

  /// Notes that the worker now holds the server's exact weights.
  void note_exact(int worker) {
    Copy& copy = at(worker);
    if (!copy.whole.empty()) Host::copy(std::as_bytes(weights_), std::as_writable_bytes(copy.whole.span()));
    copy.current = true;
  }

  [[nodiscard]] bool is_current(int worker) { return at(worker).current; }

  /// Notes that the worker holds `weights`, at the start or when a simulation is resumed.
  void restore(int worker, std::span<const T> weights, bool current) {
    Copy& copy = at(worker);
    if (!copy.whole.empty()) Host::copy(std::as_bytes(weights), std::as_writable_bytes(copy.whole.span()));
    format_->take_probe(weights, copy.probe);
    copy.current = current;
  }

  /// Updates the probe of a worker that computes with the weights that it was sent.
  void probe_what_was_sent(int worker) {
    Copy& copy = at(worker);
    format_->take_probe(copy.whole.empty() ? weights_ : copy.whole.span(), copy.probe);
  }

  /// Estimates a worker's squared distances to the server's weights and to the mean of all workers'.
  void measure(int worker, const PushScheduler& scheduler, Reply& reply) {
    if (server_probe_.empty()) return;
    const std::span<const float> own = at(worker).probe;
    const auto squares_to = [&](std::span<const float> other, double factor) {
      double sum = 0;
      for (std::size_t i = 0; i < own.size(); ++i)
        sum += std::pow(double{own[i]} - factor * double{other[i]}, 2);
      return sum * static_cast<double>(weights_.size()) / static_cast<double>(own.size());
    };
    format_->take_probe(weights_, server_probe_);
    reply.to_centre = squares_to(server_probe_, 1);

    fill_with(server_probe_, 0.0f);
    double present = 0;
    for (int other = 0; other < std::ssize(copies_); ++other) {
      if (!scheduler.present(other)) continue;
      ++present;
      std::ranges::transform(server_probe_, at(other).probe, server_probe_.begin(), std::plus());
    }
    reply.to_mean = squares_to(server_probe_, 1 / present);
  }

 private:
  struct Copy {
    Buffer<T> whole;
    std::vector<float> probe;
    bool current = true;
  };

  Copy& at(int worker) { return copies_[static_cast<std::size_t>(worker)]; }

  /// Encodes the difference to the worker's copy. The worker adds the same message to the same values, so
  /// what the codec drops becomes part of the next difference.
  std::optional<std::size_t> encode_change(Host& host, const Copy& copy, std::span<std::byte> room,
                                           std::uint64_t seed) const {
    const auto change = host.scratch<T>(weights_.size());
    host.for_each<T>(Difference{}, weights_, read_only(copy.whole.span()), change.span());
    const std::optional<std::size_t> bytes = format_->pull.encode(host, change.span(), {room, seed});
    if (bytes) format_->pull.decode_add(host, room.first(*bytes), never, 1, copy.whole.span());
    return bytes;
  }

  const ShardFormat<T>* format_;
  std::span<const T> weights_;
  std::vector<Copy> copies_;
  std::vector<float> server_probe_;  ///< Scratch memory for one probe.
};

}  // namespace gradwire::detail
