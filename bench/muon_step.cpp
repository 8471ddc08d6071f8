// Prints the median milliseconds of a step of Muon on one rank and one thread: muon_step WIDTH LAYERS
// The matrices are those of a transformer. See bench/race_muon.

#include <gradwire/muon.hpp>
#include <iostream>
#include <random>

#include "timing.hpp"

namespace gw = gradwire;

int main(int argc, char** argv) try {
  if (argc != 3) throw std::runtime_error("usage: muon_step WIDTH LAYERS");
  const std::size_t width = std::stoul(argv[1]), layers = std::stoul(argv[2]);
  gw::run_threads(1, [&](gw::Threads& world) {
    std::vector<float> weights(12 * width * width * layers), gradient(weights.size());
    gw::Parameters parameters;
    for (std::size_t at = 0; at < weights.size();) {
      for (const auto& [rows, columns] :
           {std::pair{3 * width, width}, {width, width}, {4 * width, width}, {width, 4 * width}}) {
        parameters.add(std::to_string(at), {&weights[at], rows * columns}, {&gradient[at], rows * columns},
                       {rows, columns});
        at += rows * columns;
      }
    }
    gw::DataParallel step(world, parameters, gw::Dense{}, gw::Muon{}, {.threads = 1});
    std::mt19937 random(1);  // NOLINT(cert-msc32-c,cert-msc51-cpp)
    std::vector<double> seconds(5);
    for (double& each : seconds) {
      std::ranges::generate(gradient, [&] { return std::normal_distribution<float>()(random); });
      each = timing::seconds_of([&] { step.step(); });
    }
    std::cout << 1e3 * timing::median(seconds) << '\n';
  });
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
