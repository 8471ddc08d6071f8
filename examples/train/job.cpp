#include "job.hpp"

#include <array>
#include <iostream>
#include <stdexcept>

#include "host_engine.hpp"

namespace gw = gradwire;

namespace train {

Job::Job(const Settings& settings)
    : settings_(settings), codec_(gw::parse_codec(settings.compress).describe()) {
  static_cast<void>(optimizer<gw::Host>());  // Checks its settings before the data is read.
  train_ = read_images(settings.data, "train");
  test_ = read_images(settings.data, "t10k");
  const auto size_of = [](const Images& images) {
    return std::to_string(images.height) + " x " + std::to_string(images.width);
  };
  if (size_of(train_) != size_of(test_)) {
    throw std::runtime_error("in " + settings.data.string() + ", training images have " + size_of(train_) +
                             " pixels and test images " + size_of(test_) + ".");
  }
}

void Job::run_on_host(gw::AnyBackend& world) const {
  HostEngine engine;
  run(world, engine);
}

gw::TrainerOptions Job::start(gw::AnyBackend& world, Progress& progress) const {
  const Settings& s = settings_;
  gw::TrainerOptions options{
      .epochs = s.epochs, .batch_size = s.batch_size, .seed = s.seed, .schedule = gw::Cosine{}};
  if (world.rank() != 0) return options;
  prepare_output(s);
  std::cout << s.model << " on " << train_.size() << " images: backend " << s.backend << ", device "
            << s.device << ", ranks " << world.size() << ", compress " << codec_ << ", optimizer "
            << s.optimizer << ", lr " << s.lr << '\n'
            << std::flush;
  options.on_step = [&](const gw::StepReport& report) { progress.step(report); };
  options.on_epoch = [&](const gw::EpochReport& report) { progress.epoch(report); };
  return options;
}

void Job::finish(gw::AnyBackend& world, const std::vector<gw::EpochReport>& epochs, const gw::Metrics& test,
                 std::uint64_t bytes_sent, std::uint64_t weights_hash) const {
  Summary summary;
  summary.ranks = world.size();
  summary.codec = codec_;
  summary.test = test;
  for (const gw::EpochReport& epoch : epochs) {
    summary.train_seconds += epoch.train_seconds;
    summary.skipped_steps += epoch.skipped_steps;
  }
  summary.bytes_sent = static_cast<double>(bytes_sent + world.bytes_sent());
  world.all_reduce(std::span(&summary.bytes_sent, 1), gw::Op::mean);
  summary.weights_hash.resize(static_cast<std::size_t>(world.size()));
  world.all_gather(std::array{weights_hash}, summary.weights_hash);
  if (world.rank() == 0) write_summary(settings_, summary);
}

}  // namespace train
