#pragma once

#include <gradwire/gradwire.hpp>
#include <vector>

#include "classifier.hpp"
#include "report.hpp"
#include "settings.hpp"

namespace train {

/// What the ranks of one process share. Making it finds every fault in the settings and the data.
class Job {
 public:
  explicit Job(const Settings& settings);

  [[nodiscard]] const Settings& settings() const { return settings_; }

  /// One rank's part.
  template <gradwire::Device D>
  void run(gradwire::AnyBackend& world, DeviceEngine<D>& engine) const {
    const Settings& s = settings_;
    Classifier model(engine, s.model, train_, s.seed, world.rank());
    gradwire::DataParallel dp(world, model.parameters(), gradwire::parse_codec<D>(s.compress), optimizer<D>(),
                              {.clip_norm = s.clip_norm, .seed = s.seed});
    Progress progress(s.epochs);
    gradwire::Trainer trainer(model, dp, start(world, progress));
    const std::vector<gradwire::EpochReport> epochs = trainer.fit(train_, test_);
    const gradwire::Metrics test = epochs.empty() ? trainer.evaluate(test_) : epochs.back().validation;
    finish(world, epochs, test, dp.bytes_sent(), gradwire::weights_hash(model.parameters()));
  }

  void run_on_host(gradwire::AnyBackend& world) const;

 private:
  template <gradwire::Device D>
  [[nodiscard]] gradwire::BasicAnyOptimizer<float, D> optimizer() const {
    const auto with_decay = [&](auto chosen) -> gradwire::BasicAnyOptimizer<float, D> {
      chosen.weight_decay = settings_.weight_decay.value_or(chosen.weight_decay);
      return chosen;
    };
    if (settings_.optimizer == "adam") return with_decay(gradwire::Adam{.lr = settings_.lr});
    if (settings_.optimizer == "adamw") return with_decay(gradwire::AdamW{.lr = settings_.lr});
    return with_decay(gradwire::Sgd{.lr = settings_.lr, .momentum = settings_.momentum});
  }

  gradwire::TrainerOptions start(gradwire::AnyBackend& world, Progress& progress) const;
  void finish(gradwire::AnyBackend& world, const std::vector<gradwire::EpochReport>& epochs,
              const gradwire::Metrics& test, std::uint64_t bytes_sent, std::uint64_t weights_hash) const;

  Settings settings_;
  std::string codec_;
  Images train_;
  Images test_;
};

}  // namespace train
