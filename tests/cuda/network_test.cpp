// gradwire-train's networks on cuDNN and cuBLAS. It needs no data files, and no library for the host's side.

#include <gradwire/gradwire.hpp>

#include "classifier.hpp"
#include "cudnn_engine.cuh"
#include "host_engine.hpp"
#include "support/gpus.cuh"

using test::Floats;

namespace {

std::vector<Floats> gradients(train::Engine& engine, const std::string& model) {
  Floats targets(50);
  for (const std::size_t place : {0U, 19U, 21U, 34U, 44U}) targets[place] = 1;
  train::Network network(engine, train::plan_of(model, 10), {1, 1, 9, 12}, 3);
  std::mt19937_64 noise(1);  // NOLINT(cert-msc32-c,cert-msc51-cpp): both engines draw the same masks
  const std::span<float> scores = network.forward(test::normal(5 * 9 * 12, 1), &noise);
  train::cross_entropy(scores, targets, 10);
  network.backward(scores);
  std::vector<Floats> all;
  for (const train::Network::Weight& weight : network.weights())
    engine.download(weight.gradient, all.emplace_back(weight.gradient.size()));
  return all;
}

/// 4 x 4 images in which the label's pixel is bright.
train::Images bright_pixels(std::size_t count) {
  train::Images images{4, 4, std::vector<std::uint8_t>(16 * count), {}};
  for (std::size_t i = 0; i < count; ++i) images.values[16 * i + images.labels.emplace_back(i % 10)] = 255;
  return images;
}

}  // namespace

TEST_CASE("cuDNN's gradients are the host's") {
  const test::Gpu gpu;
  train::HostEngine on_host;
  train::CudnnEngine on_gpu(gpu.cuda);
  for (const char* model : {"convnet", "mlp"}) {
    const std::vector<Floats> expected = gradients(on_host, model), found = gradients(on_gpu, model);
    for (std::size_t i = 0; i < expected.size(); ++i) {
      const double largest = test::distance(expected[i], Floats(expected[i].size()));
      CHECK_MESSAGE(test::distance(found[i], expected[i]) < 1e-4 * largest, std::string(model), ", tensor ",
                    i);
    }
  }
}

TEST_CASE("the convnet learns on GPUs, with no drift" * doctest::test_suite("long")) {
  test::on_every_gpu_backend({2}, [](gw::AnyBackend& world, gw::Cuda& gpu) {
    const train::Images images = bright_pixels(400);
    train::CudnnEngine engine(gpu);
    train::Classifier model(engine, images, {.model = "convnet"});
    gw::DataParallel dp(world, model.parameters(), gw::Fp16{}, gw::AdamW{.lr = 0.01f});
    gw::Trainer trainer(model, dp, {.epochs = 2, .batch_size = 5, .schedule = gw::Cosine{}, .accumulate = 2});
    trainer.fit(train::Loader(images));
    CHECK(trainer.evaluate(train::Loader(bright_pixels(20))).accuracy > 0.85);
    CHECK(test::same_on_all_ranks(world, std::vector{gw::weights_hash(model.parameters())}));
  });
}
