#pragma once

// A small job for the tests of the loop and of its files.

#include <numeric>

#include "support/model.hpp"

namespace test {

using AnyStep = gw::DataParallel<gw::AnyBackend, gw::AnyCodec, gw::AnyOptimizer>;

/// Few sizes, for tests that take many steps.
inline const Worlds two_ranks{.sizes = {2}}, three_ranks{.sizes = {3}};

/// Predicts one number, with the loss (w - x)^2 / 2. An even x counts as right.
struct MeanModel : Model<> {
  std::vector<std::size_t> batch_sizes;
  Floats seen;

  MeanModel() : Model({1}) {}

  double train_on(const Floats& values, double loss_scale = 1) {
    batch_sizes.push_back(values.size());
    seen.insert(seen.end(), values.begin(), values.end());
    g[0] = 0;
    for (const float x : values) g[0] += (w[0] - x) / static_cast<float>(values.size());
    g[0] *= static_cast<float>(loss_scale);
    return score_of(values).loss;
  }

  [[nodiscard]] gw::Score score_of(const Floats& values) const {
    CHECK(!values.empty());
    double loss = 0;
    for (const float x : values) loss += std::pow(double{w[0] - x}, 2) / 2;
    return {.loss = loss / static_cast<double>(values.size()),
            .correct = std::ranges::count_if(values, [](float x) { return std::fmod(x, 2.0f) == 0; })};
  }

  static Floats pick(const Floats& data, gw::Batch batch) {
    Floats values;
    for (const std::size_t i : batch) values.push_back(data[i]);
    return values;
  }

  double train_batch(const Floats& data, gw::Batch batch) { return train_on(pick(data, batch)); }
  [[nodiscard]] gw::Score evaluate_batch(const Floats& data, gw::Batch batch) const {
    return score_of(pick(data, batch));
  }

  double train_batch(const Floats& values, gw::BatchContext& context) {
    const double loss = train_on(values, context.loss_scale);
    context.ready({0});
    return loss;
  }
  [[nodiscard]] gw::Score evaluate_batch(const Floats& values) const { return score_of(values); }
};

inline Floats counting(std::size_t count, float first = 0) {
  Floats values(count);
  std::iota(values.begin(), values.end(), first);
  return values;
}

/// A stream of one rank's values.
struct Trickle {
  Floats values;
  std::size_t taken = 0;

  void restart(std::int64_t /*pass*/) { taken = 0; }

  std::optional<Floats> next(std::size_t batch_size) {
    const auto batch = gw::detail::Range{taken, values.size()}.chunk(0, batch_size).of(std::span(values));
    taken += batch.size();
    return batch.empty() ? std::nullopt : std::optional(Floats(batch.begin(), batch.end()));
  }
};

template <class M = MeanModel>
struct Job {
  M model;
  AnyStep dp;
  gw::Trainer<M, AnyStep> trainer;

  Job(gw::AnyBackend& world, gw::TrainerOptions options, gw::AnyOptimizer optimizer = gw::Sgd{.lr = 0.1f},
      const char* codec = "none", const gw::SyncOptions& sync = {})
      : dp(world, model.params, gw::parse_codec(codec), std::move(optimizer), sync),
        trainer(model, dp, std::move(options)) {}
};

}  // namespace test
