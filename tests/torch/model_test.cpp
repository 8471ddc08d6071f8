#include "torch/support.hpp"

using test::distance, test::flat, test::Net, test::steps;

namespace {

/// A sample stands for one of `Net`'s batches.
struct Batches {
  std::size_t count;
  [[nodiscard]] std::size_t size() const { return count; }
};

auto model_of(Net& net) {
  return gw::TorchModel(
      net, [&net](const Batches& /*data*/, gw::Batch batch) { return net.loss(static_cast<int>(batch[0])); });
}

struct Signs {
  [[nodiscard]] static std::size_t size() { return 40; }
  [[nodiscard]] static at::Tensor load(gw::Batch batch, std::uint64_t /*seed*/) {
    return torch::tensor(std::vector<std::int64_t>(batch.begin(), batch.end())).sub(19.5).unsqueeze(1);
  }
};

}  // namespace

TEST_CASE(
    "a Trainer takes a module where LibTorch alone takes it, with overlap, accumulation or a loss scale") {
  const std::vector<gw::TrainerOptions> ways{
      {.overlap = true}, {.accumulate = 2}, {.loss_scale = {{.initial = 1024}}}};
  for (gw::TrainerOptions options : ways) {
    const int batches = 2 * static_cast<int>(options.accumulate);
    const at::Tensor expected = test::trained_alone(batches);
    options.batch_size = 1;
    options.shuffle = false;
    gw::run_threads(2, [&](gw::Threads& world) {
      Net net(50 * world.rank());
      auto params = gw::parameters(net);
      gw::DataParallel dp(world, params, gw::Dense{}, test::our_sgd);
      auto model = model_of(net);
      gw::Trainer(model, dp, options).fit(Batches{static_cast<std::size_t>(batches * steps)}, Batches{3});
      CHECK(distance(flat(net), expected) < 1e-5);
      CHECK(net.norm->num_batches_tracked.item<int>() == batches / 2 * steps);
    });
  }
}

TEST_CASE("a part that the user keeps in evaluation mode stays so through a validation") {
  gw::run_threads(1, [](gw::Threads& world) {
    Net net;
    net.norm->eval();
    auto params = gw::parameters(net);
    gw::DataParallel dp(world, params, gw::Dense{}, test::our_sgd);
    auto model = model_of(net);
    gw::Trainer(model, dp, {.epochs = 2}).fit(Batches{1}, Batches{1});
    CHECK(net.norm->num_batches_tracked.item<int>() == 0);
    CHECK(net.head->is_training());
  });
}

TEST_CASE("a module trains under a server and under LocalSgd") {
  const at::Tensor expected = test::trained_alone(2);
  const gw::TrainerOptions options{.batch_size = 1, .shuffle = false};
  gw::run_threads(3, [&](gw::Threads& world) {
    Net net(50 * world.rank());
    auto params = gw::parameters(net);
    gw::ParameterServer ps(world, params, gw::Dense{}, test::our_sgd);
    if (ps.is_server()) return ps.serve();
    auto model = model_of(net);
    gw::Trainer(model, ps, options).fit(Batches{2 * steps});
    CHECK(distance(flat(net).slice(0, 21), expected.slice(0, 21)) < 0.02);  // Past those that go unused.
  });
  gw::run_threads(1, [&](gw::Threads& world) {
    Net net;
    auto params = gw::parameters(net);
    gw::LocalSgd local(world, params, gw::Dense{}, test::our_sgd, {.period = 2});
    auto model = model_of(net);
    gw::Trainer(model, local, options).fit(Batches{steps});
    CHECK(distance(flat(net), test::trained_alone(1)) < 1e-5);
  });
}

TEST_CASE("a TorchScore gives the accuracy, and a module's optional members are called") {
  struct Line : torch::nn::LinearImpl {
    Line() : LinearImpl(torch::nn::LinearOptions(1, 1).bias(false)) {
      torch::nn::init::constant_(weight, -1);
    }
    void before_evaluation() { ++evaluations; }
    int evaluations = 0;
  };
  gw::run_threads(2, [](gw::Threads& world) {
    Line line;
    auto params = gw::parameters(line);
    gw::DataParallel dp(world, params, gw::Dense{}, gw::Sgd{.lr = 0.1f});
    gw::TorchModel model(line, [&](const at::Tensor& x, gw::BatchContext& context) {
      context.metrics.count("with_gradients", at::GradMode::is_enabled() ? 1 : 0);
      const at::Tensor margin = line.forward(x) * x.sign();
      return gw::TorchScore{torch::softplus(-margin).mean(), margin.gt(0).sum()};
    });
    gw::Trainer trainer(model, dp, {.batch_size = 5});
    CHECK(trainer.evaluate(Signs()).accuracy == 0);
    const gw::EpochReport report = trainer.fit(Signs(), Signs()).back();
    CHECK(report.validation.accuracy == 1);
    CHECK(report.train["with_gradients"] == 8);
    CHECK(report.validation["with_gradients"] == 0);
    CHECK(line.evaluations == 2);
  });
}

TEST_CASE("a TorchScore's count weighs its batch, under overlap too") {
  for (const bool overlap : {false, true}) {
    gw::run_threads(3, [&](gw::Threads& world) {
      torch::nn::Linear line(torch::nn::LinearOptions(1, 1).bias(false));
      torch::nn::init::zeros_(line->weight);
      auto params = gw::parameters(*line);
      gw::DataParallel dp(world, params, gw::Dense{}, gw::Sgd{.lr = 1});
      gw::TorchModel model(*line, [&](const Batches& /*data*/, gw::Batch batch) {
        const at::Tensor tokens =
            torch::full({std::array{0, 10, 100}.at(batch[0]), 1}, static_cast<float>(batch[0]));
        return gw::TorchScore{.loss = line(tokens).mean(), .count = torch::tensor(tokens.size(0))};
      });
      gw::Trainer(model, dp, {.batch_size = 1, .overlap = overlap}).fit(Batches{3});
      CHECK(line->weight.item<double>() == doctest::Approx(-210.0 / 110));
    });
  }
}

TEST_CASE("batch norm takes a short last step, and keeps nothing of a bad one") {
  gw::run_threads(4, [](gw::Threads& world) {
    torch::nn::BatchNorm1d norm(2);
    auto params = gw::parameters(*norm);
    gw::DataParallel dp(world, params, gw::Dense{}, gw::Sgd{});
    gw::TorchModel model(*norm, [&](const Batches& /*data*/, gw::Batch batch) {
      const at::Tensor x = test::noise({std::ssize(batch), 2}, 1);
      return norm(batch[0] == 16 && norm->is_training() ? x * test::infinity() : x).square().mean();
    });
    gw::Trainer trainer(model, dp, {.batch_size = 16, .shuffle = false});
    CHECK(trainer.fit(Batches{71}, Batches{8}).at(0).train["skipped_steps"] == 1);
    CHECK(norm->running_var.isfinite().all().item<bool>());
    CHECK(norm->num_batches_tracked.item<int>() == (world.rank() == 0 ? 1 : 0));
  });
}

TEST_CASE("dropout repeats in a run that is stopped and scored on the way") {
  const auto train = [](bool breaks) {
    at::Tensor weights;
    gw::run_threads(1, [&](gw::Threads& world) {
      Net net;
      auto params = gw::parameters(net);
      gw::DataParallel dp(world, params, gw::Dense{}, test::our_sgd);
      gw::TorchModel model(net, [&](const Batches& /*data*/, gw::Batch /*batch*/) {
        return torch::dropout(net.sometimes, 0.5, net.is_training()).sum();
      });
      gw::Trainer trainer(model, dp, {.epochs = 2, .batch_size = 1, .epochs_per_run = breaks ? 1 : 2});
      trainer.fit(Batches{3});
      if (breaks) trainer.evaluate(Batches{2});
      if (breaks) trainer.fit(Batches{3});
      weights = flat(net);
    });
    return weights;
  };
  torch::manual_seed(1);
  const Net drawn;
  const at::Tensor next_draw = torch::rand(3);
  torch::manual_seed(1);
  const at::Tensor broken = train(true);
  CHECK(torch::rand(3).equal(next_draw));  // Only making the module has drawn from the user's generator.
  CHECK(distance(broken, train(false)) == 0);
}
