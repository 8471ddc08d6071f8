#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "gradwire/core/algorithms.hpp"
#include "gradwire/core/copy.hpp"
#include "gradwire/optim/probe.hpp"
#include "gradwire/optim/update.hpp"
#include "gradwire/strategy/server/protocol.hpp"
#include "gradwire/strategy/server/shard_format.hpp"

namespace gradwire::detail {

/// A server's optimizer without its type, so that the rest of a server is not instantiated per optimizer.
template <Real T>
class ServerOptimizer {
 public:
  virtual ~ServerOptimizer() = default;

  /// Sets the rate, momentum and weight decay, and returns the optimizer's new fingerprint.
  virtual std::uint64_t set_knobs(const Knobs& knobs) = 0;
  [[nodiscard]] virtual Layout layout() const = 0;
  /// Multiplies the rate that `set_knobs` has set.
  virtual void scale_rate(double factor) = 0;
  virtual void update(const Host& host, const UpdateJob<T>& job) const = 0;
};

template <Real T, Optimizer O>
class ServerOptimizerOf final : public ServerOptimizer<T> {
 public:
  explicit ServerOptimizerOf(O optimizer) : optimizer_(std::move(optimizer)) {}

  std::uint64_t set_knobs(const Knobs& knobs) override {
    detail::set_knobs(optimizer_, knobs);
    rate_ = knobs.lr;
    return fingerprint<T>(optimizer_, Isa::portable);
  }
  [[nodiscard]] Layout layout() const override { return updater(optimizer_).layout(); }
  void scale_rate(double factor) override { turn(optimizer_.lr, rate_ * factor); }
  void update(const Host& host, const UpdateJob<T>& job) const override {
    updater(optimizer_).update(host, job);
  }

 private:
  O optimizer_;
  double rate_ = 0;
};

/// Adds up some numbers over all servers.
using SumOverServers = FunctionRef<void(std::span<double>)>;

/// One server's share of the weights, with the optimizer's state for them.
template <Real T>
class Shard {
 public:
  struct Update {
    ServerOptimizer<T>& optimizer;
    std::span<const T> gradient;
    std::span<const std::uint8_t> used;  ///< Holds 1 for each tensor that has a gradient.
    Verdict verdict;
    double rate_factor;
    double momentum;  ///< Is 0 if the optimizer has no momentum.
    float lag;        ///< `Step::lag` of the compressed tensors.
  };

  GRADWIRE_COLD Shard(const ServerConfig& config, const ShardFormat<T>& format)
      : config_(&config),
        range_(format.range),
        counts_(format.counter_count()),
        squares_(2 * config.layout.tensors.size()) {
    ranges_.reserve(config.layout.tensors.size());
  }

  /// An array is allocated, as zeros, when it is first needed.
  std::span<T> array(int number) {
    const auto index = static_cast<std::size_t>(number);
    if (arrays_.size() <= index) arrays_.resize(index + 1);
    if (arrays_[index].empty()) arrays_[index] = zeros<T>(Host(), range_.size());
    return arrays_[index].span();
  }
  std::span<T> weights() { return array(weights_array); }

  /// Returns this server's part of the range that a request reads or writes.
  std::span<std::byte> bytes_of(const Request& request) {
    if (request.array == counts_array) return array_bytes(counts_);
    return std::as_writable_bytes(within(request.range).of(array(request.array)));
  }

  double& updates() { return counts_[0]; }
  double& largest_rate() { return counts_[1]; }

  void update(Host& host, const Update& update, SumOverServers sum) {
    const Layout layout = update.optimizer.layout();
    states_.clear();
    for (std::size_t i = 0; i < layout.state_names.size(); ++i)
      states_.push_back(array(first_state_array + static_cast<int>(i)));
    ranges_.clear();
    for (std::size_t i = 0; i < update.used.size(); ++i) {
      if (update.used[i] == 0) continue;
      const FlatTensor& tensor = config_->layout.tensors[i];
      double &steps = counts_[2 + i], &product = counts_[2 + update.used.size() + i];
      UpdateCount count{static_cast<std::int64_t>(steps++), product};
      if (const Range part = within(tensor.range); !part.empty())
        ranges_.push_back({part.of(weights()), part.of(update.gradient), part.begin, count.steps + 1,
                           tensor.options, &squares_[2 * i], product,
                           tensor.range.end <= config_->layout.compressible ? update.lag : 0});
      count.advance(layout.needs_momentum_product ? std::optional(update.momentum) : std::nullopt);
      product = count.momentum_product;
    }
    update.optimizer.scale_rate(update.rate_factor);
    const bool has_momentum = config_->workers_keep_momentum();
    if (layout.layerwise) {
      fill_with(squares_, 0);
      update.optimizer.update(host, {ranges_, states_, &update.verdict, has_momentum, true});
      sum(squares_);
    }
    host.in_parallel(range_.size(), [&](Host& worker, Range share) {
      for (const UpdateRange<T>& whole : ranges_) {
        const std::array own{whole.only(share)};
        if (!own[0].weights.empty())
          update.optimizer.update(worker, {own, states_, &update.verdict, has_momentum});
      }
    });
  }

  /// The part of a range of the flat layout that lies in this shard, counted from the shard's start.
  [[nodiscard]] Range within(Range flat) const { return range_.offsets_of(flat); }

 private:
  const ServerConfig* config_;
  Range range_;
  std::vector<Buffer<T>> arrays_;
  std::vector<double> counts_;
  std::vector<double> squares_;  ///< Two squared norms for each tensor, for a layerwise optimizer.
  std::vector<std::span<T>> states_;
  std::vector<UpdateRange<T>> ranges_;
};

}  // namespace gradwire::detail
