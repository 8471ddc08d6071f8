#include "job.hpp"

#include <algorithm>
#include <gradwire/io/progress.hpp>
#include <gradwire/train/model.hpp>
#include <gradwire/train/pace.hpp>
#include <gradwire/train/prefetch.hpp>
#include <gradwire/train/sampler.hpp>
#include <iostream>
#include <nlohmann/json.hpp>
#include <stdexcept>

#include "loss.hpp"

namespace gw = gradwire;

namespace train {
namespace {

struct Prediction {
  std::string file;
  std::size_t index;
  std::vector<Guess> guesses;
};

std::string size_of(const Images& images) {
  return std::to_string(images.height) + " x " + std::to_string(images.width);
}

void write_predictions(const Settings& settings, std::span<const Prediction> predictions) {
  auto json = nlohmann::ordered_json::array();
  for (const Prediction& prediction : predictions) {
    std::cout << prediction.file << ' ' << prediction.index << ':';
    auto top = nlohmann::ordered_json::array();
    for (const Guess& guess : prediction.guesses) {
      std::cout << "  " << guess.label << " (" << gw::detail::fixed(100 * guess.probability, 1) << "%)";
      top.push_back({{"class", guess.label}, {"probability", guess.probability}});
    }
    std::cout << '\n';
    json.push_back({{"file", prediction.file}, {"index", prediction.index}, {"top", top}});
  }
  write_json(settings, "predict.json", json);
}

}  // namespace

ImageJob::ImageJob(Settings settings, ImageSettings images)
    : Job(std::move(settings)), images_(std::move(images)) {
  const Settings& s = Job::settings();
  if (s.mode == "synthetic") {
    train_ = synthetic_images(25'600);
    test_ = synthetic_images(1);
  } else {
    const bool needs_training_set = s.trains() || s.mode == "input";
    if (needs_training_set) train_ = read_images(s.data, Part::train);
    test_ = read_images(s.data, Part::test);
    if (needs_training_set && size_of(train_) != size_of(test_))
      throw std::runtime_error("in " + s.data + ", training images have " + size_of(train_) +
                               " pixels and test images " + size_of(test_) + ".");
  }
  for (const auto* bytes : {&train_.values, &train_.labels, &test_.values, &test_.labels}) note_data(*bytes);
  for (const std::string& path : images_.inputs) inputs_.push_back(read_inputs(path, test_));
  if (images_.augmentation.drop_channels > 0 && test_.channels == 1)
    throw std::runtime_error("--drop-channels needs images with more than one channel.");
  if (std::cmp_greater_equal(images_.auc_class.value_or(0), test_.classes))
    throw std::runtime_error("--auc-class must be below " + std::to_string(test_.classes) + ".");
}

void ImageJob::run(Worker& worker) const {
  const Settings& s = settings();
  gw::AnyBackend& world = worker.training().run().world();
  start(worker.training(), std::to_string(std::max(train_.size(), test_.size())) + " images");
  if (s.trains()) {
    const Loader test(test_);
    train(
        worker.training(),
        [&] { return worker.fit(Loader(train_, images_.augmentation), s.mode == "both" ? &test : nullptr); },
        [&] { return worker.evaluate(test); });
    return;
  }
  prepare_to_score(worker.training());
  if (s.mode == "predict") return predict(worker);

  gw::NamedValues values;
  if (s.mode == "validate") {
    values = worker.evaluate(Loader(test_)).values;
  } else if (s.mode == "input") {
    values = time_input(world);
  } else if (const auto epochs = worker.fit(Loader(train_, images_.augmentation), nullptr); !epochs.empty()) {
    values = epochs.back().train.values;
  }
  if (world.rank() == 0) write_values(s, values);
}

/// Rank 0 does it alone.
void ImageJob::predict(Worker& worker) const {
  if (worker.training().run().world().rank() != 0) return;
  const std::size_t classes = test_.classes;
  std::vector<Prediction> predictions;
  for (std::size_t file = 0; file < inputs_.size(); ++file) {
    const gw::Sampler sampler({.samples = inputs_[file].size(),
                               .batch_size = settings().eval_batch_size.value_or(settings().batch_size),
                               .shuffle = false});
    for (std::int64_t step = 0; step < sampler.steps(); ++step) {
      std::span<const float> rows = worker.scores(Loader(inputs_[file]).load(sampler.batch(step), 0));
      for (const std::size_t index : sampler.batch(step)) {
        predictions.push_back({images_.inputs[file], index,
                               top_classes(rows.first(classes), static_cast<std::size_t>(images_.top))});
        rows = rows.subspan(classes);
      }
    }
  }
  write_predictions(settings(), predictions);
}

gw::NamedValues ImageJob::time_input(gw::AnyBackend& world) const {
  const Settings& s = settings();
  const Loader loader(train_, images_.augmentation);
  const gw::Sampler sampler({train_.size(), s.batch_size, world.rank(), world.size(), s.seed});
  const std::int64_t steps = s.steps.value_or(s.epochs.value_or(1) * sampler.steps());
  gw::Prefetch<Inputs> batches(s.prefetch, [&, step = std::int64_t{0}]() mutable {
    const gw::Batch batch = sampler.batch(step % sampler.steps());
    return ++step > steps ? std::nullopt
                          : std::optional(batch.empty() ? Inputs() : loader.load(batch, batch[0]));
  });
  gw::Pace pace;
  world.barrier();
  for (auto start = std::chrono::steady_clock::now(); const std::optional<Inputs> inputs = batches.next();) {
    const auto now = std::chrono::steady_clock::now();
    pace.add(inputs->labels.size(), gw::Seconds(now - std::exchange(start, now)).count());
  }
  return pace.over_all_ranks(world);
}

}  // namespace train
