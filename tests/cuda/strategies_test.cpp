// Workers whose tensors are on a GPU, beside workers whose tensors are on the host.

#include <future>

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
