// Whole steps on a GPU, beside the same steps on the host.

#include "support/codecs.hpp"
#include "support/exchanges.hpp"
#include "support/gpu_model.cuh"

using test::Floats;
using test::gpu_codec;
using test::GpuModel;

namespace {

const std::vector<std::size_t> sizes{300, 1, 1500, 47};
constexpr std::size_t count = 1848;
/// The long tensor travels alone, and the others are packed.
const gw::SyncOptions options{.clip_norm = 15, .bucket_bytes = 6000};

/// Eighths, so that there are ties, and sums are exact in any order.
Floats gradient(const gw::AnyBackend& world, std::size_t step) {
  Floats values = test::gradient_of(test::rank_of(world), step, count);
  for (float& value : values) value = std::round(8 * value) / 8;
  return values;
}

std::vector<std::byte> all_state(test::GpuStep& dp, const gw::Cuda& gpu) {
  std::vector<std::byte> bytes;
  dp.visit_state([&](const gw::State& piece) {
    CHECK(gpu.holds(piece.values.bytes()) == piece.on_device);
    std::ranges::copy(test::download(gpu, piece.values.bytes()), std::back_inserter(bytes));
  });
  return bytes;
}

/// A codec turns a last bit that the devices round differently into another choice, so a few may differ.
bool nearly_all_agree(const Floats& a, const Floats& b) {
  std::size_t agreeing = 0;
  for (std::size_t i = 0; i < a.size(); ++i) agreeing += std::abs(a[i] - b[i]) < 1e-4f;
  return agreeing >= a.size() - 6;
}

void check_against_the_host(gw::AnyBackend& world, const gw::Cuda& gpu, const std::string& spec) {
  INFO(spec);
  test::Model on_host(sizes);
  GpuModel on_gpu(gpu, sizes);
  std::ranges::copy(test::normal(count, test::rank_of(world)), on_host.w.begin());
  on_gpu.w.set(on_host.w);
  gw::DataParallel host_step(world, on_host.params, gw::parse_codec(spec), test::with_momentum, options);
  test::GpuStep gpu_step(world, on_gpu.params, gpu_codec(spec), test::with_momentum, options);
  const test::OnGpu moved(gpu, Floats(1500));
  for (std::size_t step = 0; step < 2; ++step) {
    on_host.set_gradient(gradient(world, step));
    on_gpu.g.set(on_host.g);
    if (step == 1) {  // The loss scale halves, a gradient moves, and rank 0 lacks another.
      moved.set(Floats(on_host.gradient(2).begin(), on_host.gradient(2).end()));
      on_gpu.params.rebind({2}, on_gpu.w.span().subspan(301, 1500), moved.span());
      if (world.rank() == 0) {
        on_host.params.rebind({3}, on_host.weights(3), {});
        on_gpu.params.rebind({3}, on_gpu.w.span().last(47), {});
      }
    }
    const gw::StepOptions uneven{.samples = world.rank() == 2 ? 2 : 1, .loss_scale = step == 0 ? 0.5 : 0.25};
    const gw::StepResult expected = host_step.step(uneven), result = gpu_step.step(uneven);
    CHECK(result.applied);
    CHECK(result.samples == expected.samples);
    CHECK(result.grad_norm == doctest::Approx(expected.grad_norm).epsilon(1e-3));
    // The host sends factors this short to all in one round, and NCCL counts as going around a ring.
    const double bytes =
        static_cast<double>(result.bytes_sent) / std::max(1.0, static_cast<double>(expected.bytes_sent));
    // NCCL's messages are padded to one length, which shows in buckets as short as these.
    const bool pads = world.channel().device().is_native(gw::detail::reduction_of<float, gw::Op::sum>());
    CHECK(bytes <= (pads ? 1.5 : 1.05));
    if (world.size() > 1) CHECK(bytes >= (spec.starts_with("powersgd") ? 0.66 : 0.95));
  }
  CHECK(nearly_all_agree(on_gpu.w.get(), on_host.w));
  if (spec == "none") CHECK(test::distance(on_gpu.w.get(), on_host.w) < 1e-6);
  CHECK(test::same_on_all_ranks(world, on_gpu.w.get()));
}

}  // namespace

TEST_CASE("a step on a GPU is the host's step, with the same bits on all ranks") {
  test::on_every_gpu_backend({2}, [](gw::AnyBackend& world, gw::Cuda& gpu) {
    for (const char* spec : test::each_exchange) check_against_the_host(world, gpu, spec);
  });
}

TEST_CASE("a step on a GPU is the host's step with every codec, on one rank and on three" *
          doctest::test_suite("long")) {
  test::on_every_gpu_backend({1, 3}, [](gw::AnyBackend& world, gw::Cuda& gpu) {
    for (const std::string& spec : test::codecs_of_syncs()) check_against_the_host(world, gpu, spec);
  });
}

TEST_CASE("on GPUs too, the inputs that have broken other libraries give their means" *
          doctest::test_suite("long")) {
  test::on_every_gpu_backend({4}, [](gw::AnyBackend& world, gw::Cuda& gpu) {
    for (const test::Exchange& exchange : test::known_exchanges(test::rank_of(world))) {
      INFO(exchange.spec, " of ", exchange.gradient[0]);
      GpuModel model(gpu, {exchange.gradient.size()});
      test::GpuSync sync(world, model.params, gpu_codec(exchange.spec));
      model.g.set(exchange.gradient);
      CHECK(sync.average({.samples = exchange.samples}).applied);
      CHECK(exchange.gives(model.g.get()));
    }
  });
}

TEST_CASE("GPUs with other lengths, types or codec settings get an error that names both") {
  test::on_every_gpu_backend({2}, [](gw::AnyBackend& world, gw::Cuda& gpu) {
    const test::OnGpu floats(gpu, Floats(1 + test::rank_of(world)));
    const test::OnGpu integers(gpu, std::vector<int>(1));
    GpuModel model(gpu, {10});
    gw::AnyBackend longer = world.split(0), other_type = world.split(0);
    test::check_error<gw::Mismatch>([&] { longer.all_reduce(floats.span()); }, {"of 1 float", "of 2 float"});
    test::check_error<gw::Mismatch>(
        [&] {
          world.rank() == 0 ? other_type.all_reduce(floats.span()) : other_type.all_reduce(integers.span());
        },
        {"of 1 float", "of 1 int32"});
    test::check_error<gw::Mismatch>(
        [&] { test::GpuSync(world, model.params, gpu_codec(world.rank() == 0 ? "topk:0.1" : "topk:0.2")); },
        {"topk:0.1", "topk:0.2"});
  });
}

TEST_CASE("PowerSgd with more vectors than a loop takes at once is the host's, on a tall matrix") {
  test::on_every_gpu_backend({1}, [](gw::AnyBackend& world, gw::Cuda& gpu) {
    test::Model on_host({2800});
    GpuModel on_gpu(gpu, {2800});
    gw::GradientSync host_sync(world, on_host.params, gw::parse_codec("powersgd:5"));
    test::GpuSync gpu_sync(world, on_gpu.params, gpu_codec("powersgd:5"));
    on_host.set_gradient(test::normal(2800, 1));
    on_gpu.g.set(on_host.g);
    CHECK(gpu_sync.average().grad_norm == doctest::Approx(host_sync.average().grad_norm));
    CHECK(test::distance(on_gpu.g.get(), on_host.g) < 1e-4);
  });
}

TEST_CASE("overlap on a GPU gives the same bits" * doctest::test_suite("long")) {
  test::on_every_gpu_backend({2}, [](gw::AnyBackend& world, gw::Cuda& gpu) {
    for (const char* spec : test::each_exchange) {
      INFO(std::string(spec));
      GpuModel<> plain(gpu, sizes), overlapped(gpu, sizes);
      test::GpuStep first(world, plain.params, gpu_codec(spec), test::with_momentum, options);
      test::GpuStep second(world, overlapped.params, gpu_codec(spec), test::with_momentum, options);
      for (std::size_t step = 0; step < 2; ++step) {
        plain.g.set(gradient(world, step));
        first.step();
        if (step > 0) second.begin();
        overlapped.g.set(gradient(world, step));
        for (const std::size_t slot : {2UL, 0UL, 3UL}) second.ready({slot});
        second.step();
      }
      CHECK(test::same_bits(overlapped.w.get(), plain.w.get()));
    }
  });
}

TEST_CASE("a host backend takes Parameters on a GPU as it is") {
  const auto rank = [](gw::AnyBackend& world) {
    const test::Gpu gpu(world.rank());
    GpuModel model(gpu.cuda, sizes);
    gw::GradientSync sync(world, model.params);
    model.g.set(test::gradient_of(test::rank_of(world), 0, count));
    CHECK(sync.average().applied);
    CHECK(test::distance(model.g.get(), test::mean_gradient(test::size_of(world), 0, count)) < 1e-6);
  };
  test::on_every_backend(rank, {.sizes = {3}});
}

TEST_CASE("queued steps give the bits of steps that wait, and an inf or NaN among them changes nothing" *
          doctest::test_suite("long")) {
  test::on_every_gpu_backend({2}, [](gw::AnyBackend& world, gw::Cuda& gpu) {
    for (const char* spec : test::each_exchange) {
      INFO(std::string(spec));
      GpuModel<> waiting(gpu, sizes), queued(gpu, sizes);
      test::GpuStep first(world, waiting.params, gpu_codec(spec), test::with_momentum, options);
      test::GpuStep second(world, queued.params, gpu_codec(spec), test::with_momentum, options);
      for (std::size_t step = 0; step < 2; ++step) {
        Floats values = gradient(world, step);
        waiting.g.set(values);
        first.step();
        queued.g.set(values);
        second.queue_step();
        if (world.rank() == 1) values[1000 * step] = step == 0 ? test::nan() : test::infinity();
        queued.g.set(values);
        second.queue_step();
      }
      CHECK_FALSE(second.wait().applied);
      CHECK(test::same_bits(queued.w.get(), waiting.w.get()));
      CHECK(all_state(second, gpu) == all_state(first, gpu));
      CHECK(gw::weights_hash(queued.params) == gw::weights_hash(waiting.params));
    }
  });
}

TEST_CASE("average fills every GPU's gradients with NaN after a NaN on one") {
  test::on_every_gpu_backend({2}, [](gw::AnyBackend& world, gw::Cuda& gpu) {
    GpuModel model(gpu, {3, 2});
    test::GpuSync sync(world, model.params, gpu_codec("fp16"));
    model.g.set({1, 2, world.rank() == 1 ? test::nan() : 3, 4, 5});
    CHECK_FALSE(sync.average().applied);
    CHECK(std::ranges::all_of(model.g.get(), test::is_nan));
  });
}

TEST_CASE("__half weights take steps too small for them, through their master weights") {
  test::on_every_gpu_backend({2}, [](gw::AnyBackend& world, gw::Cuda& gpu) {
    GpuModel<__half> model(gpu, {40, 3});
    const auto all = [](float x) { return std::vector(43, std::bit_cast<__half>(gw::Half(x))); };
    model.w.set(all(1));
    test::GpuStep dp(world, model.params, gw::Dense{}, gw::Sgd{.lr = 0x1p-12f});
    for (int step = 0; step < 4; ++step) {
      model.g.set(all(-1));
      dp.step();
    }
    CHECK(test::same_bits(model.w.get(), all(1 + 0x1p-10f)));
  });
}

TEST_CASE("without master weights a GPU rounds as the host does, and a rule can skip its step") {
  test::on_every_gpu_backend({2}, [](gw::AnyBackend& world, gw::Cuda& gpu) {
    const gw::SyncOptions lean{.master_weights = false};
    std::vector<gw::BFloat16> weights(343, gw::BFloat16(1)), gradient(343);
    gw::Parameters on_host;
    on_host.add("t0", std::span(weights).first(300), std::span(gradient).first(300));
    on_host.add("t1", std::span(weights).last(43), std::span(gradient).last(43));
    GpuModel<gw::BFloat16> on_gpu(gpu, {300, 43});
    on_gpu.w.set(weights);
    gw::DataParallel host_step(world, on_host, gw::parse_codec("none"), gw::Sgd{.lr = 0x1p-9f}, lean);
    test::GpuStep gpu_step(world, on_gpu.params, gw::Dense{}, gw::Sgd{.lr = 0x1p-9f}, lean);
    const gw::SkipRule is_spike = [](double norm) { return norm > 100; };
    host_step.skip_if(is_spike);
    gpu_step.skip_if(is_spike);
    for (const float value : {-1.0f, 64.0f, -1.0f}) {
      std::ranges::fill(gradient, gw::BFloat16(value));
      on_gpu.g.set(gradient);
      host_step.step();
      CHECK(gpu_step.step().applied == (value < 0));
    }
    CHECK(test::same_bits(on_gpu.w.get(), weights));
    CHECK(std::ranges::count(weights, 1.0f) < 300);
  });
}

TEST_CASE("tensors that are not on the GPU, or on another stream than the backend's, are refused") {
  test::on_every_gpu_backend({1}, [](gw::AnyBackend& world, gw::Cuda& gpu) {
    Floats host(5);
    GpuModel model(gpu, {5});
    test::GpuSync sync(world, model.params, gw::Dense{});
    model.params.rebind(gw::Slot{0}, model.w.span(), host);
    test::check_error<gw::InvalidArgument>([&] { sync.average(); },
                                           {"\"t0\" is not in the memory of the GPU"});

    const test::Gpu other(gpu.ordinal());
    GpuModel elsewhere(other.cuda, {5});
    test::check_error<gw::InvalidArgument>(
        [&] { const test::GpuSync refused(world, elsewhere.params, gw::Dense{}); },
        {"different GPUs or streams"});
  });
}

TEST_CASE(
    "on a GPU, a write to 16-bit weights holds, a queued bad step rolls buffers back, and drift is noticed") {
  test::on_every_gpu_backend({2}, [](gw::AnyBackend& world, gw::Cuda& gpu) {
    test::GpuModel<gw::BFloat16> model(gpu, {40, 3});
    const test::OnGpu statistic(gpu, test::Floats(100, 1));
    model.params.add_buffer("statistic", statistic.span());
    test::GpuStep dp(world, model.params, test::gpu_codec("none"), gw::Sgd{.lr = 1});
    const auto all = [](float value) { return std::vector(43, gw::BFloat16(value)); };
    const auto step = [&](float gradient, float seen) {
      model.g.set(all(gradient));
      statistic.set(test::Floats(100, seen));
      dp.queue_step();
    };
    model.w.set(all(4));
    step(1, 2);
    step(world.rank() == 1 ? test::infinity() : 1, test::infinity());
    CHECK(statistic.get() == test::Floats(100, 2));
    CHECK(dp.steps() == 1);
    CHECK(test::same_bits(model.w.get(), all(3)));

    if (world.rank() == 1) model.w.set(all(5));
    step(1, 2);
    test::check_error<gw::Mismatch>([&] { dp.wait(); }, {R"(the weights of "t0")"});
  });
}
