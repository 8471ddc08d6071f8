#include "job.hpp"

#include <array>
#include <iostream>
#include <stdexcept>

#include "mlp.hpp"
#include "report.hpp"

namespace gw = gradwire;

namespace train {
namespace {

gw::AnyOptimizer make_optimizer(const Settings& s) {
  const auto with_decay = [&](auto optimizer) -> gw::AnyOptimizer {
    optimizer.weight_decay = s.weight_decay.value_or(optimizer.weight_decay);
    return optimizer;
  };
  if (s.optimizer == "adam") return with_decay(gw::Adam{.lr = s.lr});
  if (s.optimizer == "adamw") return with_decay(gw::AdamW{.lr = s.lr});
  return with_decay(gw::Sgd{.lr = s.lr, .momentum = s.momentum});
}

}  // namespace

Job::Job(const Settings& settings)
    : settings_(settings),
      codec_(gw::parse_codec(settings.compress)),
      optimizer_(make_optimizer(settings)),
      train_(read_images(settings.data, "train")),
      test_(read_images(settings.data, "t10k")) {
  if (train_.pixels != test_.pixels) {
    throw std::runtime_error("in " + settings.data.string() + ", training images have " +
                             std::to_string(train_.pixels) + " pixels and test images " +
                             std::to_string(test_.pixels) + ".");
  }
}

void Job::run(gw::AnyBackend& world) const {
  const Settings& s = settings_;
  const bool leads = world.rank() == 0;
  Mlp model(train_.pixels, s.seed);
  gw::DataParallel dp(world, model.parameters(), codec_, optimizer_,
                      {.clip_norm = s.clip_norm, .seed = s.seed});

  Progress progress(s.epochs);
  gw::TrainerOptions options{
      .epochs = s.epochs, .batch_size = s.batch_size, .seed = s.seed, .schedule = gw::Cosine{}};
  if (leads) {
    prepare_output(s);
    std::cout << s.model << " on " << train_.size() << " images: backend " << s.backend << ", ranks "
              << world.size() << ", compress " << codec_.describe() << ", optimizer " << s.optimizer
              << ", lr " << s.lr << '\n'
              << std::flush;
    options.on_step = [&](const gw::StepReport& report) { progress.step(report); };
    options.on_epoch = [&](const gw::EpochReport& report) { progress.epoch(report); };
  }
  gw::Trainer trainer(model, dp, options);
  const std::vector<gw::EpochReport> epochs = trainer.fit(train_, test_);

  Summary summary;
  summary.ranks = world.size();
  summary.codec = codec_.describe();
  summary.test = epochs.empty() ? trainer.evaluate(test_) : epochs.back().validation;
  for (const gw::EpochReport& epoch : epochs) {
    summary.train_seconds += epoch.train_seconds;
    summary.skipped_steps += epoch.skipped_steps;
  }
  summary.bytes_sent = static_cast<double>(dp.bytes_sent() + world.bytes_sent());
  world.all_reduce(std::span(&summary.bytes_sent, 1), gw::Op::mean);
  summary.weights_hash.resize(static_cast<std::size_t>(world.size()));
  world.all_gather(std::array{gw::weights_hash(model.parameters())}, summary.weights_hash);
  if (leads) write_summary(s, summary);
}

}  // namespace train
