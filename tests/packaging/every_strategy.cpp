// A user's program that trains, saves and loads under each strategy: every_strategy FOLDER
// The oldest compiler that gradwire supports builds it, and it fails unless each strategy finds the minimum.

#include <array>
#include <cmath>
#include <filesystem>
#include <gradwire/gradwire.hpp>
#include <gradwire/io.hpp>
#include <iostream>
#include <stdexcept>
#include <string>
#include <vector>

namespace gw = gradwire;

namespace {

/// One weight, with the loss (w - x)^2 / 2.
struct Mean {
  std::array<float, 1> weight{}, gradient{};
  gw::Parameters<> parameters;

  Mean() { parameters.add("weight", weight, gradient); }

  double train_batch(const std::vector<float>& data, gw::Batch batch) {
    gradient[0] = 0;
    for (const std::size_t i : batch) gradient[0] += (weight[0] - data[i]) / static_cast<float>(batch.size());
    return evaluate_batch(data, batch).loss;
  }

  [[nodiscard]] gw::Score evaluate_batch(const std::vector<float>& data, gw::Batch batch) const {
    double loss = 0;
    for (const std::size_t i : batch) loss += std::pow(double{weight[0] - data[i]}, 2) / 2;
    return {.loss = loss / static_cast<double>(batch.size())};
  }
};

gw::AnyStrategy make_strategy(const std::string& name, gw::Threads& world, gw::Parameters<>& parameters) {
  const gw::AnyCodec codec = gw::parse_codec("fp16");
  const gw::AnyOptimizer sgd = gw::Sgd{.lr = 0.2f};
  if (name == "local") return gw::LocalSgd(world, parameters, codec, sgd, {.period = 2});
  if (name == "server") return gw::ParameterServer(world, parameters, codec, sgd);
  if (name == "elastic") return gw::ElasticAveraging(world, parameters, codec, sgd, {.period = 2});
  return gw::DataParallel(world, parameters, codec, sgd);
}

void train(gw::Threads& world, const std::string& name, const std::filesystem::path& folder) {
  Mean model;
  gw::AnyStrategy strategy = make_strategy(name, world, model.parameters);
  if (strategy.is_server()) return strategy.serve();

  const std::vector<float> threes(60, 3);
  gw::Trainer trainer(model, strategy, {.epochs = 5, .batch_size = 2});
  trainer.fit(threes, threes);
  gw::save(folder / name, trainer);
  gw::load(folder / name, trainer);
  const double loss = trainer.evaluate(threes).loss;
  if (!(loss < 1e-3)) throw std::runtime_error(name + " ended with a loss of " + std::to_string(loss));
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 2) throw std::runtime_error("usage: every_strategy FOLDER");
  for (const std::string name : {"data-parallel", "local", "server", "elastic"})
    gw::run_threads(3, [&](gw::Threads& world) { train(world, name, argv[1]); });
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
