#pragma once

#include <gradwire/gradwire.hpp>

#include "choices.hpp"
#include "job.hpp"
#include "strategies.hpp"

namespace train {

/// One rank's strategy and trainer for a model, as the settings ask for them.
template <class M, gradwire::Device D>
class TrainingOf final : public Training {
  using Strategy = gradwire::BasicAnyStrategy<float, D>;

 public:
  /// All but `parameters` must outlive it.
  TrainingOf(const Settings& settings, gradwire::AnyBackend& world, M& model,
             gradwire::Parameters<float, D> parameters)
      : settings_(&settings),
        strategy_(strategy_of(settings, world, parameters)),
        optimizer_as_set_(strategy_.optimizer()),
        trainer_(model, strategy_, trainer_options(settings)) {}

  gradwire::Trainer<M, Strategy>& trainer() { return trainer_; }

  gradwire::Run& run() override { return trainer_; }
  void add(gradwire::Callback& callback) override { trainer_.add(callback); }

  void broadcast_weights() override { strategy_.broadcast_weights(); }
  void reset_optimizer() override {
    strategy_.optimizer() = optimizer_as_set_;
    if (auto* outer = strategy_.outer_optimizer()) *outer = outer_optimizer_of<D>(settings_->strategy);
  }
  [[nodiscard]] std::uint64_t bytes_sent() const override { return strategy_.bytes_sent(); }
  [[nodiscard]] std::uint64_t weights_hash() const override {
    return gradwire::weights_hash(strategy_.parameters());
  }

 private:
  const Settings* settings_;
  Strategy strategy_;
  gradwire::BasicAnyOptimizer<float, D> optimizer_as_set_;
  gradwire::Trainer<M, Strategy> trainer_;
};

}  // namespace train
