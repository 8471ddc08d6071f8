// gradwire's side of bench/race_torch: torch_steps MODEL WAY STEPS WEIGHTS_FILE
// Rank 0 writes the last weights as plain floats, and prints the median milliseconds of a step.

#include <torch/torch.h>

#include <cmath>
#include <fstream>
#include <gradwire/mpi.hpp>
#include <gradwire/torch.hpp>
#include <iostream>

#include "timing.hpp"

namespace gw = gradwire;
namespace nn = torch::nn;

namespace {

nn::Sequential model_called(const std::string& name) {
  if (name == "mlp")
    return nn::Sequential(nn::Flatten(), nn::Linear(784, 2048), nn::Tanh(), nn::Linear(2048, 2048),
                          nn::Tanh(), nn::Linear(2048, 10));
  return nn::Sequential(nn::Conv2d(1, 16, 3), nn::BatchNorm2d(16), nn::Tanh(), nn::AvgPool2d(2),
                        nn::Conv2d(16, 32, 3), nn::Tanh(), nn::AvgPool2d(2), nn::Flatten(),
                        nn::Linear(800, 10));
}

/// Returns the median seconds of `step`.
double time_steps(gw::Mpi& world, int steps,
                  const std::function<void(const torch::Tensor&, const torch::Tensor&)>& step) {
  std::vector<double> seconds;
  torch::manual_seed(1 + static_cast<std::uint64_t>(world.rank()));
  for (int i = 0; i < steps; ++i) {
    const torch::Tensor images = torch::randn({32, 1, 28, 28}),
                        labels = torch::randint(10, {32}, torch::kLong);
    world.barrier();
    seconds.push_back(timing::seconds_of([&] { step(images, labels); }));
  }
  return timing::median(seconds);
}

double run_steps(gw::Mpi& world, nn::Sequential& model, const std::string& way, int steps) {
  const auto backward = [&](const torch::Tensor& images, const torch::Tensor& labels) {
    model->zero_grad();
    nn::functional::cross_entropy(model->forward(images), labels).backward();
  };
  auto params = gw::parameters(*model);
  if (way == "DataParallel") {
    gw::DataParallel dp(world, params, gw::Dense{}, gw::Sgd{.lr = 0.01f, .momentum = 0.9f});
    return time_steps(world, steps, [&](const torch::Tensor& images, const torch::Tensor& labels) {
      backward(images, labels);
      dp.step();
    });
  }
  torch::optim::SGD optimizer(model->parameters(), torch::optim::SGDOptions(0.01).momentum(0.9));
  gw::GradientSync sync(world, params);
  return time_steps(world, steps, [&](const torch::Tensor& images, const torch::Tensor& labels) {
    if (way == "GradientSync+begin") sync.begin();
    backward(images, labels);
    if (sync.average().applied) optimizer.step();
  });
}

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<std::string> arguments(argv, argv + argc);
  const double steps = argc == 5 ? gw::detail::parse_number(arguments[3]).value_or(0) : 0;
  if (steps < 1 || steps > 1e9 || steps != std::floor(steps))
    throw std::invalid_argument("bench/race_torch runs this program.");
  gw::Mpi world;
  torch::set_num_threads(1);
  nn::Sequential model = model_called(arguments[1]);
  torch::manual_seed(0);
  for (const torch::Tensor& weights : model->parameters())
    weights.detach().normal_(weights.dim() > 1 ? 0 : 0.5, 0.03);

  const double seconds = run_steps(world, model, arguments[2], static_cast<int>(steps));
  if (world.rank() > 0) return 0;
  const torch::Tensor all = nn::utils::parameters_to_vector(model->parameters());
  std::ofstream(arguments[4], std::ios::binary)
      .write(static_cast<const char*>(all.data_ptr()), static_cast<std::streamsize>(all.nbytes()));
  std::cout << 1e3 * seconds << '\n';
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
