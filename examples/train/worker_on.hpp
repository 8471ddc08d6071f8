#pragma once

#include <gradwire/gradwire.hpp>

#include "classifier.hpp"
#include "job.hpp"
#include "strategies.hpp"
#include "worker.hpp"

namespace train {

/// This is all of the program that is compiled once for each device.
template <gradwire::Device D>
class WorkerOn final : public Worker {
 public:
  WorkerOn(const Job& job, gradwire::AnyBackend& world, DeviceEngine<D>& engine)
      : settings_(&job.settings()),
        model_(engine, job.test_images(),
               {settings_->model, static_cast<std::uint64_t>(settings_->seed), settings_->precision,
                settings_->auc_class,
                [this](const std::string& name) { return tensor_options(*settings_, name); }}),
        strategy_(strategy_of(*settings_, world, model_.parameters())),
        optimizer_as_set_(strategy_.optimizer()),
        trainer_(model_, strategy_, trainer_options(*settings_)) {}

  gradwire::Run& run() override { return trainer_; }
  void add(gradwire::Callback& callback) override { trainer_.add(callback); }

  std::vector<gradwire::EpochReport> fit(const Loader& train, const Loader* validation) override {
    return validation == nullptr ? trainer_.fit(train) : trainer_.fit(train, *validation);
  }
  gradwire::Metrics evaluate(const Loader& data) override { return trainer_.evaluate(data); }
  std::span<const float> scores(const Inputs& inputs) override { return model_.scores(inputs); }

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
  using Strategy = gradwire::BasicAnyStrategy<float, D>;

  const Settings* settings_;
  Classifier<D> model_;
  Strategy strategy_;
  gradwire::BasicAnyOptimizer<float, D> optimizer_as_set_;
  gradwire::Trainer<Classifier<D>, Strategy> trainer_;
};

}  // namespace train
