// Whole AdamW steps of one rank on a GPU, with the shapes of real models: gpu_steps [MODEL]...
// It prints one line of JSON for each model. bench/race_gpu_steps adds PyTorch.

#include <gradwire/cuda.cuh>
#include <iostream>
#include <random>
#include <string>
#include <vector>

#include "race/shapes.hpp"
#include "timing.hpp"

namespace gw = gradwire;

namespace {

/// Each tensor has memory of its own, as under a framework.
class Model {
 public:
  Model(const gw::Cuda& gpu, const race::Shapes& shapes) : params(gpu) {
    std::mt19937 random(1);  // NOLINT(cert-msc32-c,cert-msc51-cpp): every run measures the same input
    std::normal_distribution<float> normal(0, 0.004f);
    for (const gw::Shape& shape : shapes) {
      std::vector<float> values(gw::detail::element_count(shape).value_or(0));
      std::ranges::generate(values, [&] { return normal(random); });
      const Arrays& own = arrays_.emplace_back(Arrays{gw::detail::zeros<float>(gpu, values.size()),
                                                      gpu.allocate<float>(values.size()),
                                                      gpu.allocate<float>(values.size())});
      gpu.upload(std::as_bytes(std::span(values)), std::as_writable_bytes(own.fresh.span()));
      params.add(std::to_string(arrays_.size()), own.weights.span(), own.gradient.span(), shape);
    }
  }

  /// A step uses the gradients' memory, so each needs them anew.
  void backward() const {
    for (const Arrays& own : arrays_)
      gw::detail::convert<float>(params.device(), own.fresh.span(), own.gradient.span());
    params.device().wait();
  }

  gw::Parameters<float, gw::Cuda> params;

 private:
  struct Arrays {
    gw::Buffer<float> weights, gradient, fresh;
  };

  std::vector<Arrays> arrays_;
};

double microseconds_of_a_step(gw::AnyBackend& world, Model& model, const char* spec, int steps) {
  gw::DataParallel dp(world, model.params, gw::parse_codec<gw::Cuda>(spec), gw::AdamW{}, {.clip_norm = 1});
  std::vector<double> times;
  for (int step = 0; step < steps; ++step) {
    model.backward();
    times.push_back(timing::seconds_of([&] {
      dp.step();
      model.params.device().wait();
    }));
  }
  return 1e6 * timing::median(times);
}

void measure(gw::AnyBackend& world, const std::string& name) {
  const race::Shapes shapes = race::shapes_named(name);
  Model model(gw::Cuda(), shapes);
  std::cout << R"({"model": ")" << name << R"(", "sizes": [)";
  for (const gw::Shape& shape : shapes)
    std::cout << (&shape == shapes.data() ? "" : ", ") << gw::detail::element_count(shape).value_or(0);
  std::cout << "]";
  for (const char* spec : {"none", "fp16", "topk:0.01"})
    std::cout << ", \"" << spec
              << "\": " << microseconds_of_a_step(world, model, spec, name == "small" ? 1 : 31);
  std::cout << "}\n";
}

}  // namespace

int main(int argc, char** argv) try {
  std::vector<std::string> models(argv + 1, argv + argc);
  if (models.empty()) models = {"resnet50", "gpt2"};
  gw::run_threads(1, [&](gw::AnyBackend& world) {
    for (const std::string& name : models) measure(world, name);
  });
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
