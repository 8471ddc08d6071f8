#pragma once

#include "../common/training.hpp"
#include "classifier.hpp"
#include "job.hpp"
#include "worker.hpp"

namespace train {

/// This is all of the program that is compiled once for each device.
template <gradwire::Device D>
class WorkerOn final : public Worker {
 public:
  WorkerOn(const ImageJob& job, gradwire::AnyBackend& world, DeviceEngine<D>& engine)
      : model_(engine, job.test_images(),
               {job.settings().model, static_cast<std::uint64_t>(job.settings().seed),
                job.settings().precision, job.image_settings().auc_class,
                [&job](const std::string& name) { return tensor_options(job.settings(), name); }}),
        training_(job.settings(), world, model_, model_.parameters()) {}

  Training& training() override { return training_; }
  std::vector<gradwire::EpochReport> fit(const Loader& train, const Loader* validation) override {
    return validation == nullptr ? training_.trainer().fit(train)
                                 : training_.trainer().fit(train, *validation);
  }
  gradwire::Metrics evaluate(const Loader& data) override { return training_.trainer().evaluate(data); }
  std::span<const float> scores(const Inputs& inputs) override { return model_.scores(inputs); }

 private:
  Classifier<D> model_;
  TrainingOf<Classifier<D>, D> training_;
};

}  // namespace train
