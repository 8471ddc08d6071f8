#include <gradwire/io.hpp>

#include "torch/support.hpp"

// After LibTorch.
#include "support/files.hpp"

using test::distance, test::flat, test::Net, test::steps;

namespace {

struct One : torch::nn::Module {
  explicit One(const at::Tensor& values)
      : weights(register_parameter("weights", values, values.is_floating_point())) {}
  at::Tensor weights;
};

struct Counter : torch::autograd::PostAccumulateGradHook {
  explicit Counter(int& count) : calls(&count) {}
  void operator()(const at::Tensor& /*tensor*/) override { ++*calls; }
  int* calls;
};

}  // namespace

TEST_CASE("with torch's optimizer, ranks train as LibTorch does alone, whoever uses a parameter") {
  const at::Tensor expected = test::trained_alone(2);
  for (const int way : {0, 1, 2, 3, 4, 5, 6, 7}) {
    const bool overlap = (way & 1) != 0, frees = (way & 2) != 0, channels_last = (way & 4) != 0;
    gw::run_threads(2, [&](gw::Threads& world) {
      CAPTURE(way);
      Net net(50 * world.rank());
      if (channels_last) test::to_channels_last(net.convolution);
      torch::optim::SGD optimizer = test::torch_sgd(net);
      auto params = gw::parameters(net);
      gw::GradientSync sync(world, params, {.bucket_bytes = 64});
      for (int step = 0; step < steps; ++step) {
        if (overlap) sync.begin();
        optimizer.zero_grad(frees);
        net.sometimes.mutable_grad().reset();
        net.loss(2 * step + world.rank()).backward();
        CHECK(sync.average().applied);
        CHECK(net.sometimes.grad().defined() == (step % 3 != 2));
        optimizer.step();
      }
      CHECK(!net.never.grad().defined());
      CHECK(distance(flat(net), expected) < 1e-5);
    });
  }
}

TEST_CASE("with our optimizer, gradients accumulate without an exchange, and the last backward overlaps") {
  const at::Tensor expected = test::trained_alone(4);
  gw::run_threads(2, [&](gw::Threads& world) {
    Net net(50 * world.rank());
    test::to_channels_last(net.convolution);
    auto params = gw::parameters(net);
    gw::DataParallel dp(world, params, gw::Dense{}, test::our_sgd, {.bucket_bytes = 64});
    for (int step = 0; step < steps; ++step) {
      const std::uint64_t before = dp.bytes_sent();
      net.zero_grad();
      (net.loss(4 * step + world.rank()) / 2).backward();
      CHECK(dp.bytes_sent() == before);
      dp.begin();
      (net.loss(4 * step + 2 + world.rank()) / 2).backward();
      dp.step();
    }
    CHECK(distance(flat(net), expected) < 1e-5);
  });
}

TEST_CASE("after begin, a gradient is averaged while backward still runs") {
  gw::run_threads(2, [](gw::Threads& world) {
    One late(torch::zeros(1));
    const at::Tensor early = late.register_parameter("early", torch::zeros(1));
    auto params = gw::parameters(late);
    gw::GradientSync sync(world, params, {.bucket_bytes = 4});
    bool averaged = false;
    const at::Tensor middle = late.weights.exp();
    middle.register_hook([&](const at::Tensor& /*gradient*/) {
      const volatile float* mean = early.grad().data_ptr<float>();
      for (int look = 0; look < 60'000 && *mean != 2; ++look)
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
      averaged = *mean == 2;
    });
    sync.begin();
    ((middle + early) * (1 + 2 * world.rank())).sum().backward();
    sync.average();
    CHECK(averaged);
  });
}

TEST_CASE("gradients that are sparse, or that autograd has put in one memory, get their own") {
  for (const bool overlap : {false, true}) {
    gw::run_threads(2, [&](gw::Threads& world) {
      One net(torch::zeros({2, 2}));
      const at::Tensor other = net.register_parameter("other", torch::zeros({2, 2}));
      torch::nn::Embedding table =
          net.register_module("table", torch::nn::Embedding(torch::nn::EmbeddingOptions(3, 1).sparse(true)));
      auto params = gw::parameters(net);
      gw::GradientSync sync(world, params, {.bucket_bytes = 4});
      if (overlap) sync.begin();
      const at::Tensor sum = net.weights.view(-1) + other.view(-1);
      ((sum * torch::full(4, 1.0 + 2 * world.rank())).sum() + table(torch::tensor({world.rank()})).sum())
          .backward();
      if (!overlap) REQUIRE(net.weights.grad().is_alias_of(other.grad()));
      sync.average();
      CHECK(net.weights.grad().equal(torch::full({2, 2}, 2.0)));
      CHECK(other.grad().equal(torch::full({2, 2}, 2.0)));
      CHECK(table->weight.grad().equal(torch::tensor({{0.5}, {0.5}, {0.0}})));
    });
  }
}

TEST_CASE("a gradient that the user has kept stays as it was") {
  gw::run_threads(1, [](gw::Threads& world) {
    One net(torch::zeros({2, 2}));
    auto params = gw::parameters(net);
    gw::GradientSync sync(world, params);
    std::vector<at::Tensor> kept;
    for (const double factor : {1, 2, 3}) {
      net.zero_grad();
      sync.begin();
      (net.weights.view(-1) * torch::full(4, factor)).sum().backward();
      sync.average();
      kept.push_back(net.weights.grad());
    }
    CHECK(torch::stack(kept).sum({1, 2}).equal(torch::tensor({4.0, 8.0, 12.0})));
  });
}

TEST_CASE("after a step that is not applied, all ranks have the same gradients") {
  gw::run_threads(2, [](gw::Threads& world) {
    One net(torch::zeros(3));
    auto params = gw::parameters(net);
    gw::GradientSync sync(world, params);
    if (world.rank() == 0) net.weights.sqrt().sum().backward();
    CHECK(!sync.average().applied);
    CHECK(net.weights.grad().isnan().all().item<bool>());
    CHECK(!sync.average({.samples = 0}).applied);
    CHECK(!net.weights.grad().defined());

    if (world.rank() == 0) net.weights.sum().backward();
    CHECK(sync.average({.samples = world.rank()}).applied);
    CHECK(!net.weights.grad().defined());
  });
}

TEST_CASE("a module in bf16 or double trains, with buffers from rank 0") {
  const at::Tensor expected = test::trained_alone(2);
  const auto train = [&]<class T>(T tolerance, at::ScalarType type) {
    gw::run_threads(2, [&](gw::Threads& world) {
      Net net(50 * world.rank());
      for (const at::Tensor& tensor : net.parameters()) tensor.set_data(tensor.detach().to(type));
      net.norm->running_mean.set_data(torch::full(4, world.rank() + 1, type));
      net.norm->running_var.set_data(torch::ones(4, type));
      net.mask.fill_(world.rank() == 0);
      auto params = gw::parameters<T>(net);
      gw::DataParallel dp(world, params, gw::Dense{}, test::our_sgd);
      CHECK(net.norm->running_mean.eq(1).all().template item<bool>());
      CHECK(net.mask.all().template item<bool>());
      for (int step = 0; step < steps; ++step) {
        net.zero_grad();
        net.loss(2 * step + world.rank()).backward();
        dp.step();
      }
      CHECK(distance(flat(net), expected) < tolerance);
      CHECK(net.norm->num_batches_tracked.template item<int>() == steps);
    });
  };
  REQUIRE(distance(flat(Net()), expected) > 0.2);
  train(0.02f, torch::kBFloat16);
  train(1e-5, torch::kDouble);
}

TEST_CASE("weights that torch::load has moved are found again") {
  std::stringstream archive;
  torch::save(std::make_shared<One>(torch::full(3, 7.0)), archive);
  gw::run_threads(2, [&](gw::Threads& world) {
    auto net = std::make_shared<One>(torch::zeros(3));
    auto params = gw::parameters(*net);
    gw::DataParallel dp(world, params, gw::Dense{}, gw::Sgd{.lr = 1});
    if (world.rank() == 0) torch::load(net, archive);
    dp.broadcast_weights();
    net->weights.sum().backward();
    dp.step();
    CHECK(net->weights.equal(torch::full(3, 6.0)));
  });
}

TEST_CASE("weights that move after begin, or between a step and a flush, get their update") {
  gw::run_threads(2, [](gw::Threads& world) {
    One net(torch::zeros(3));
    const auto move = [&] { net.weights.set_data(net.weights.detach().clone()); };
    auto params = gw::parameters(net);
    gw::DataParallel dp(world, params, gw::Dense{}, gw::Sgd{.lr = 1});
    dp.begin();
    move();
    (net.weights * (1 + 2 * world.rank())).sum().backward();
    dp.step();
    CHECK(net.weights.equal(torch::full(3, -2.0)));

    gw::LocalSgd local(world, params, gw::Dense{}, gw::Sgd{.lr = 1});
    net.zero_grad();
    (net.weights * (1 + 2 * world.rank())).sum().backward();
    local.step();
    move();
    local.flush();
    CHECK(net.weights.equal(torch::full(3, -4.0)));
  });
}

TEST_CASE("a gradient that is changed during its exchange is refused, and the step can be skipped") {
  using Change = void (*)(at::Tensor&);
  for (const Change change : {+[](at::Tensor& gradient) { gradient.div_(2); },
                              +[](at::Tensor& gradient) { gradient = gradient / 2; },
                              +[](at::Tensor& gradient) { gradient.reset(); }}) {
    gw::run_threads(2, [&](gw::Threads& world) {
      One net(torch::zeros(3));
      auto params = gw::parameters(net);
      gw::GradientSync sync(world, params);
      sync.begin();
      net.weights.sum().backward();
      if (world.rank() == 1) {
        change(net.weights.mutable_grad());
        test::check_error<gw::InvalidArgument>([&] { sync.average(); },
                                               {"\"weights\" had its gradient changed"});
      }
      CHECK(!sync.average({.skip = world.rank() == 1}).applied);
      CHECK(net.weights.grad().isnan().all().item<bool>());
    });
  }
}

TEST_CASE("options can leave a tensor out, or keep it from torch's optimizer") {
  gw::run_threads(2, [](gw::Threads& world) {
    One net(torch::zeros(3));
    net.register_buffer("table", torch::zeros(3, torch::kComplexFloat));
    auto params = gw::parameters(net, [](const std::string& name, const at::Tensor& /*tensor*/) {
      return name == "table" ? std::nullopt : std::optional(gw::TensorOptions{.frozen = true});
    });
    CHECK(params.buffers().empty());
    gw::GradientSync sync(world, params);
    net.weights.sum().backward();
    sync.average();
    CHECK(!net.weights.grad().defined());
  });
}

TEST_CASE("the user's own hook runs too, and is left in its place") {
  gw::run_threads(1, [](gw::Threads& world) {
    One net(torch::zeros(3));
    int calls = 0;
    auto params = gw::parameters(net);
    torch::autograd::impl::set_post_acc_grad_hooks(net.weights, std::make_unique<Counter>(calls));
    const auto* own = torch::autograd::impl::post_acc_grad_hooks(net.weights).get();
    {
      gw::GradientSync sync(world, params);
      sync.begin();
      net.weights.sum().backward();
      test::check_error<gw::InvalidArgument>([&] { net.weights.sum().backward(); },
                                             {"\"weights\"", "last backward"});
      test::check_error<gw::InvalidArgument>([&] { sync.average(); }, {"pass skip"});
      net.zero_grad();
      CHECK(!sync.average({.skip = true}).applied);
      sync.begin();
    }
    CHECK(torch::autograd::impl::post_acc_grad_hooks(net.weights).get() == own);
    net.weights.sum().backward();
    CHECK(calls == 3);
  });
}

TEST_CASE("options go by name, and a parameter without requires_grad is frozen") {
  Net net;
  net.never.requires_grad_(false);
  auto params = gw::parameters(net, [](const std::string& name, const at::Tensor& tensor) {
    return gw::TensorOptions{.lr_scale = name == "head.bias" ? 2.0f : 1.0f, .decay = tensor.dim() > 1};
  });
  CHECK(params.tensors().size() == net.parameters().size() - 1);
  CHECK(params.tensors().back().options.lr_scale == 2);
  CHECK(!params.tensors().back().options.decay);
  gw::run_threads(1, [&](gw::Threads& world) {
    gw::GradientSync sync(world, params);
    net.never.requires_grad_(true);
    test::check_error<gw::InvalidArgument>([&] { sync.average(); }, {"\"never\" was frozen"});
  });
}

TEST_CASE("a tensor that cannot be followed is refused by name") {
  const auto refused = [](const at::Tensor& values, const std::string& reason) {
    test::check_error<gw::InvalidArgument>([&] { gw::parameters(One(values)); }, {"\"weights\"", reason});
  };
  refused(torch::zeros(3, torch::kDouble), "parameters<double>");
  refused(torch::zeros(3, torch::kComplexFloat), "ComplexFloat");
  refused(torch::zeros(3, torch::kMeta), "is on meta");
  refused(torch::zeros({3, 3}).select(1, 0), "gaps");
  refused(torch::zeros(3).to_sparse(), "sparse");
  CHECK(gw::parameters(One(torch::zeros(3, torch::kInt))).buffers().size() == 1);
  CHECK(gw::parameters(One(torch::zeros({}))).tensors().size() == 1);

  One net(torch::zeros(3));
  const auto params = gw::parameters(net);
  net.to(torch::kBFloat16);
  test::check_error<gw::InvalidArgument>([&] { gw::weights_hash(params); },
                                         {"\"weights\" has changed its type"});

  One tied(torch::zeros(3));
  tied.register_parameter("twin", tied.weights.detach());
  test::check_error<gw::InvalidArgument>([&] { gw::parameters(tied); },
                                         {"\"twin\" is another tensor", "\"weights\""});

  const auto differ = [](gw::Threads& world) {
    Net own;
    if (world.rank() == 1) test::to_channels_last(own.convolution);
    auto tensors = gw::parameters(own);
    const gw::GradientSync sync(world, tensors);
  };
  test::check_error<gw::Mismatch>([&] { gw::run_threads(2, differ); },
                                  {"convolution.weight", "strides [27, 1, 9, 3]"});
}

TEST_CASE("a backward through a graph from before a step is LibTorch's own error") {
  gw::run_threads(1, [](gw::Threads& world) {
    const auto check = [](Net& net, const std::function<void()>& overwrite) {
      const at::Tensor loss = net.loss(0);
      loss.backward({}, true);
      overwrite();
      test::check_error<c10::Error>([&] { loss.backward(); }, {"modified by an inplace operation"});
    };
    Net net, other;
    auto params = gw::parameters(net), other_params = gw::parameters(other);
    gw::DataParallel dp(world, params, gw::Dense{}, test::our_sgd);
    gw::LocalSgd local(world, other_params, gw::Dense{}, test::our_sgd);
    const test::Folder folder;
    gw::save(folder / "run", dp);
    check(net, [&] { dp.step(); });
    check(net, [&] { gw::load(folder / "run", dp); });
    check(net, [&] { gw::load_weights(folder / "run", params); });
    check(other, [&] { local.step(); });
  });
}

TEST_CASE("a parameter that the module gains is noticed within 100 steps, and before a save") {
  gw::run_threads(2, [](gw::Threads& world) {
    const test::Folder folder(world.rank());
    Net net;
    auto params = gw::parameters(net);
    gw::GradientSync sync(world, params);
    sync.average();
    net.head->register_parameter("late", torch::ones(2));
    test::check_error<gw::InvalidArgument>([&] { gw::save(folder / "run", sync); },
                                           {R"(gained the parameter "head.late")"});
    test::check_error<gw::InvalidArgument>(
        [&] {
          for (int step = 0; step < 100; ++step) sync.average();
        },
        {R"("head.late")"});
  });
}
