// A LibTorch image classifier under gradwire's Trainer: mpiexec -n 2 torch_classifier --compress topk:0.01

#include <CLI/CLI.hpp>
#include <cmath>
#include <gradwire/mpi.hpp>
#include <gradwire/torch.hpp>
#include <iostream>
#include <stdexcept>

#include "../common/strict_flags.hpp"
#include "images.hpp"
#include "networks.hpp"

namespace gw = gradwire;

namespace {

struct Job {
  networks::Settings network;
  std::string data = GRADWIRE_TRAIN_DATA;
  std::string compress = "none";
  int epochs = 4, batch_size = 64, seed = 0;
  float lr = 0.1f;
};

struct ImageSet {
  train::Images images;

  [[nodiscard]] std::size_t size() const { return images.size(); }

  [[nodiscard]] torch::data::Example<> load(gw::Batch batch, std::uint64_t /*seed*/) const {
    std::vector<std::uint8_t> pixels;
    std::vector<std::int64_t> labels;
    for (const std::size_t index : batch) {
      std::ranges::copy(images.image(index), std::back_inserter(pixels));
      labels.push_back(images.labels[index]);
    }
    const auto extent = [](std::size_t length) { return static_cast<std::int64_t>(length); };
    const torch::Tensor bytes = torch::from_blob(
        pixels.data(),
        {extent(batch.size()), extent(images.channels), extent(images.height), extent(images.width)},
        torch::kByte);
    return {(bytes / 255.0 - images.mean) / images.deviation, torch::tensor(labels)};
  }
};

gw::TorchScore score(networks::Network& network, const torch::data::Example<>& batch) {
  using torch::nn::functional::cross_entropy;
  const torch::Tensor features = network.lower->forward(batch.data),
                      logits = network.upper->forward(features);
  torch::Tensor loss = cross_entropy(logits, batch.target);
  if (network.auxiliary && network.is_training())
    loss = loss + 0.3 * cross_entropy(network.auxiliary->forward(features), batch.target);
  return {loss, logits.argmax(1).eq(batch.target).sum()};
}

void classify(gw::Mpi& world, Job job) {
  const ImageSet train_set{train::read_images(job.data, train::Part::train)},
      test_set{train::read_images(job.data, train::Part::test)};
  job.network.channels = static_cast<std::int64_t>(train_set.images.channels);
  job.network.classes = static_cast<std::int64_t>(train_set.images.classes);
  if (world.local_size() > 1)
    torch::set_num_threads(std::max(1, torch::get_num_threads() / world.local_size()));
  torch::manual_seed(static_cast<std::uint64_t>(job.seed) * 1000 + static_cast<std::uint64_t>(world.rank()));
  const auto network = networks::make(job.network);
  for (const torch::Tensor& weights : network->parameters()) {
    if (weights.dim() == 4) weights.set_data(weights.detach().to(torch::MemoryFormat::ChannelsLast));
  }

  auto params = gw::parameters(*network, [](const std::string& /*name*/, const torch::Tensor& weights) {
    return gw::TensorOptions{.decay = weights.dim() > 1};
  });
  gw::DataParallel dp(world, params, gw::parse_codec(job.compress),
                      gw::Sgd{.lr = job.lr, .momentum = 0.9f, .weight_decay = 5e-4f, .nesterov = true});
  gw::TorchModel model(*network, [&](const torch::data::Example<>& batch) { return score(*network, batch); });
  const auto report = [&](const gw::EpochReport& epoch) {
    if (world.rank() > 0) return;
    std::cout << "epoch " << epoch.epoch << ": loss " << epoch.train.loss << ", "
              << epoch.train["bytes_sent"] / 1e6 << " MB sent, " << epoch.train["seconds"] << " s, accuracy "
              << epoch.validation.accuracy << std::endl;
  };
  gw::Trainer trainer(model, dp,
                      {.epochs = job.epochs,
                       .batch_size = job.batch_size,
                       .seed = job.seed,
                       .schedule = gw::WarmUp{.length = 0.25, .then = gw::Cosine{}},
                       .schedule_unit = gw::Unit::epochs,
                       .overlap = true,
                       .on_epoch = report});
  const std::vector<gw::EpochReport> epochs = trainer.fit(train_set, test_set);
  if (!epochs.empty() && !std::isfinite(epochs.back().validation.loss))
    throw std::runtime_error("training has diverged: the loss is not finite. Lower --lr.");
}

}  // namespace

int main(int argc, char** argv) try {
  Job job;
  CLI::App flags(
      "Trains a LibTorch classifier on Fashion-MNIST, MNIST or CIFAR, on the processes of mpiexec.");
  flags.option_defaults()->always_capture_default();
  flags.add_option("--network", job.network.name)
      ->transform(CLI::IsMember({"resnet", "wide-resnet", "alexnet", "inception"}, CLI::ignore_case));
  flags.add_option("--blocks", job.network.blocks, "In each stage of a residual network")
      ->check(CLI::Range(1, 100));
  flags
      .add_option("--ghost", job.network.ghost,
                  "Samples that batch norm takes together; 0 is the whole batch")
      ->check(CLI::Range(0, 1 << 20));
  flags.add_option("--data", job.data, "The data set's folder");
  flags.add_option("--compress", job.compress, "A codec, such as topk:0.01+fp16");
  flags.add_option("--epochs", job.epochs);
  flags.add_option("--batch-size", job.batch_size, "Per rank");
  flags.add_option("--lr", job.lr);
  flags.add_option("--seed", job.seed);
  strict_flags::apply(flags);
  CLI11_PARSE(flags, argc, argv);

  gw::Mpi world;
  classify(world, job);
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
