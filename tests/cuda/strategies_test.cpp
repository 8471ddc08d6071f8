// Workers whose tensors are on a GPU, beside workers whose tensors are on the host.

#include <future>
#include <gradwire/device/cuda/cublas.cuh>
#include <gradwire/optim/muon.hpp>

#include "support/gpu_model.cuh"

namespace {

const std::vector<std::size_t> strategy_sizes{300, 1, 1500};

/// Both make the same steps from the same weights, and then show what all workers have in common.
template <gw::Strategy OnHost, gw::Strategy OnGpu>
void check_strategy(OnHost& on_host, test::Model<>& host_model, OnGpu& on_gpu, test::GpuModel<>& gpu_model) {
  const test::Floats start = host_model.w;
  for (std::size_t step = 0; step < 4; ++step) {
    host_model.set_gradient(test::gradient_of(test::rank_of(on_host.world()), step, start.size()));
    gpu_model.g.set(host_model.g);
    if (step == 2) {  // The user writes to a weight.
      test::Floats weights = gpu_model.w.get();
      weights[7] = host_model.w[7] = 9;
      gpu_model.w.set(weights);
    }
    CHECK(on_gpu.step().grad_norm == doctest::Approx(on_host.step().grad_norm));
  }
  on_host.settle();
  on_gpu.settle();
  CHECK(test::distance(host_model.w, start) > 0.1);
  CHECK(host_model.w[7] > 3);
  CHECK(test::distance(gpu_model.w.get(), host_model.w) < 1e-5);
  CHECK(test::same_on_all_ranks(on_host.world(), gpu_model.w.get()));
}

bool takes_threads(gw::AnyBackend& world) try {
  world.channel().link().require_threads("a test");
  return true;
} catch (const gw::InvalidArgument&) {
  return false;
}

/// `make` gives the strategy for either kind of `Parameters`.
template <class Make>
void check_on_both_devices(const Make& make) {
  test::on_every_gpu_backend({3}, [&](gw::AnyBackend& world, gw::Cuda& gpu) {
    test::Model host_model(strategy_sizes);
    test::GpuModel gpu_model(gpu, strategy_sizes);
    std::ranges::copy(test::normal(host_model.w.size(), test::rank_of(world)), host_model.w.begin());
    gpu_model.w.set(host_model.w);
    constexpr bool has_servers = gw::detail::MayServe<decltype(make(world, host_model.params))>;
    if (has_servers && !takes_threads(world))
      return test::check_error<gw::InvalidArgument>([&] { make(world, gpu_model.params); },
                                                    {"a server cannot run its threads"});
    auto on_host = make(world, host_model.params);
    auto on_gpu = make(world, gpu_model.params);
    if constexpr (has_servers) {
      if (on_gpu.is_server()) {
        auto other = std::async(std::launch::async, [&] { on_host.serve(); });
        on_gpu.serve();
        return other.get();
      }
    }
    check_strategy(on_host, host_model, on_gpu, gpu_model);
  });
}

}  // namespace

TEST_CASE("workers of a ParameterServer may hold their tensors on a GPU") {
  check_on_both_devices([](gw::AnyBackend& world, auto& parameters) {
    return gw::ParameterServer(world, parameters, gw::Dense{}, test::with_momentum);
  });
}

TEST_CASE("ElasticAveraging on a GPU is the host's") {
  check_on_both_devices([](gw::AnyBackend& world, auto& parameters) {
    return gw::ElasticAveraging(world, parameters, gw::Dense{}, test::with_momentum,
                                gw::ElasticOptions{.period = 2});
  });
}

TEST_CASE("LocalSgd on a GPU is the host's") {
  check_on_both_devices([](gw::AnyBackend& world, auto& parameters) {
    return gw::LocalSgd(world, parameters, gw::Dense{}, test::with_momentum, test::with_momentum,
                        gw::LocalOptions{.period = 3, .warm_up_steps = 1});
  });
}

TEST_CASE("SparseLoCo with a delay and fragments on a GPU is the host's") {
  test::on_every_gpu_backend({2}, [](gw::AnyBackend& world, gw::Cuda& gpu) {
    if (!takes_threads(world)) return;
    const gw::LocalOptions options{.period = 2, .delay = 1, .fragments = 2};
    const gw::SyncOptions sync{.residual_decay = 0.5f, .mean_over_senders = true};
    test::Model host_model(strategy_sizes);
    test::GpuModel gpu_model(gpu, strategy_sizes);
    gw::LocalSgd on_host(world, host_model.params, gw::TileTopK{0.25, 200}, test::with_momentum, options,
                         sync);
    gw::LocalSgd on_gpu(world, gpu_model.params, gw::TileTopK{0.25, 200}, test::with_momentum, options, sync);
    check_strategy(on_host, host_model, on_gpu, gpu_model);
  });
}

TEST_CASE("Muon on GPUs steps along the signs of a diagonal gradient, with owners and with a codec") {
  test::on_every_gpu_backend({2}, [](gw::AnyBackend& world, gw::Cuda& gpu) {
    for (const char* spec : {"none", "bf16"}) {
      test::GpuModel model(gpu, {100, 1000});  // 5 x 20 and 50 x 20.
      gw::DataParallel dp(world, model.params, test::gpu_codec(spec), gw::Muon{.lr = 1});
      test::Floats gradient(1100), expected(1100);
      for (const std::size_t first : {0U, 100U}) {
        // The iteration acts on each singular value alone.
        for (std::size_t i = 0; i < 2; ++i) {
          double x = (gradient[first + 21 * i] = i == 0 ? 3.0f : -4.0f) / 5;
          for (int k = 0; k < 5; ++k) x *= 3.4445 - 4.775 * x * x + 2.0315 * x * x * x * x;
          expected[first + 21 * i] = static_cast<float>(-x * (first == 0 ? 1 : std::sqrt(2.5)));
        }
      }
      model.g.set(test::Floats(1100, test::nan()));
      CHECK(!dp.step().applied);
      model.g.set(gradient);
      CHECK(dp.step().applied);
      CHECK(test::distance(model.w.get(), expected) < 0.05);  // A real GPU multiplies in TF32.
    }
  });
}
