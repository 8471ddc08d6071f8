// What a step asks of CUDA and in which order, which only the emulator can show.

#include <atomic>

#include "cuda/streams.cuh"
#include "support/hosts.hpp"

using test::Floats;
using test::Gate;
using test::gpu_codec;
using test::GpuModel;
using test::on_nccl;
using test::OnGpu;

namespace {

emulator::Counts counts_of(gw::detail::FunctionRef<void()> action) {
  emulator::counts() = {};
  action();
  return emulator::counts();
}

/// Rank 1 is slow. Whenever a codec runs, and so might allocate, it checks that both ranks have launched
/// alike.
struct Watchful : gw::Fp16 {
  static void check_in_step(const gw::Cuda& gpu) {
    if (gpu.ordinal() == 1) std::this_thread::sleep_for(std::chrono::milliseconds(20));
    CHECK(emulator::groups_launched(0) == emulator::groups_launched(1));
  }
  static std::size_t encode(gw::Cuda& gpu, std::span<const float> values, std::span<std::byte> room,
                            std::uint64_t seed) {
    check_in_step(gpu);
    return Fp16::encode(gpu, values, room, seed);
  }
  static void decode_add(gw::Cuda& gpu, std::span<const std::byte> message, float factor,
                         std::span<float> sums) {
    check_in_step(gpu);
    Fp16::decode_add(gpu, message, factor, sums);
  }
};

/// It copies by CUDA's own call, on a stream that it does not have from the device.
struct RawCopy {
  cudaStream_t stream;

  static constexpr std::size_t fixed_block = 1;
  static std::size_t max_bytes(std::size_t count) { return gw::Dense::max_bytes(count); }
  std::size_t encode(gw::Cuda& /*gpu*/, std::span<const float> values, std::span<std::byte> room,
                     std::uint64_t /*seed*/) const {
    test::succeed(
        cudaMemcpyAsync(room.data(), values.data(), values.size_bytes(), cudaMemcpyDefault, stream));
    return values.size_bytes();
  }
  static void decode_add(gw::Cuda& gpu, std::span<const std::byte> message, float factor,
                         std::span<float> sums) {
    gw::Dense::decode_add(gpu, message, factor, sums);
  }
};

}  // namespace

TEST_CASE("a steady step allocates nothing, on the GPU or on the host" * doctest::test_suite("long")) {
  test::on_every_gpu_backend({2}, [](gw::AnyBackend& world, gw::Cuda& gpu) {
    for (const char* spec : {"none", "quantize:8", "topk:0.25+fp16", "threshold:1"}) {
      GpuModel model(gpu, {500, 3, 20});
      test::GpuStep dp(world, model.params, gpu_codec(spec), test::with_momentum, {.bucket_bytes = 1000});
      for (std::size_t step = 0; step < 3; ++step) {
        model.g.set(test::normal(523, step));
        test::allocations = 0;
        const std::size_t allocations = counts_of([&] { dp.step(); }).allocations + test::allocations;
        CHECK_MESSAGE((allocations > 0) == (step == 0), std::string(spec), ", step ", step);
      }
    }
  });
}

TEST_CASE("with NCCL and a codec of fixed size, a step is queued while the GPU stands still") {
  on_nccl(3, {}, [](gw::Nccl& nccl, gw::Cuda& gpu) {
    for (const char* spec : test::each_exchange) {
      GpuModel model(gpu, {8});
      test::GpuStep dp(nccl, model.params, gpu_codec(spec), gw::Sgd{.lr = 1});
      dp.step();
      model.g.set({0, 0, 3, 0, 0, 0, 0, 0});
      {
        const Gate gate(gpu);
        CHECK(counts_of([&] { dp.queue_step(); }).bytes_to_host == sizeof(gw::detail::Verdict));
      }
      CHECK(dp.wait().grad_norm == doctest::Approx(3));
      CHECK(test::distance(model.w.get(), Floats{0, 0, -3, 0, 0, 0, 0, 0}) < 1e-6);
    }
  });
}

TEST_CASE("a step of a hundred tensors takes no more launches than of two, also with a norm for each") {
  const auto launches_for = [](const std::vector<std::size_t>& sizes) {
    std::size_t launches = 0;
    on_nccl(2, {}, [&](gw::Nccl& nccl, gw::Cuda& gpu) {
      GpuModel model(gpu, sizes);
      gw::DataParallel<gw::AnyBackend, test::GpuCodec, gw::Lars, float, gw::Cuda> dp(nccl, model.params,
                                                                                     gpu_codec("none"), {});
      const emulator::Counts counts = counts_of([&] { dp.step(); });
      if (nccl.rank() == 0) launches = counts.launches;
    });
    return launches;
  };
  CHECK(launches_for(std::vector<std::size_t>(100, 4)) <= launches_for({200, 200}));
}

TEST_CASE("a codec that queues work on a stream of its own finds all before it done") {
  on_nccl(2, {}, [](gw::Nccl& nccl, gw::Cuda& gpu) {
    GpuModel model(gpu, {600, 5, 600});
    gw::GradientSync sync(nccl, model.params, RawCopy{gpu.stream()}, {.bucket_bytes = 2500});
    model.g.set(Floats(1205, static_cast<float>(nccl.rank())));
    sync.average();
    CHECK(model.g.get() == Floats(1205, 0.5f));
  });
}

TEST_CASE("no thread of gradwire's opens a context on another GPU than its rank's") {
  struct Data {
    static std::size_t size() { return 8; }
    static int load(gw::Batch /*batch*/, std::uint64_t /*seed*/) { return emulator::open_current_gpu(); }
  };
  struct Net : GpuModel<> {
    using GpuModel::GpuModel;
    static double train_batch(int /*loaded*/) { return 0; }
    static gw::Score evaluate_batch(int /*loaded*/) { return {}; }
  };
  emulator::contexts() = 0;
  gw::run_threads(2, [](gw::Threads& world) {
    const test::Gpu gpu(1 + world.rank());
    gw::Nccl nccl{world, gpu.cuda};
    Net net(gpu.cuda, {64, 64}), twin(gpu.cuda, {64, 64});
    {
      test::GpuStep dp(nccl, net.params, gw::Dense{}, gw::Sgd{});
      gw::Trainer trainer(net, dp, {.batch_size = 2, .overlap = true, .prefetch = 2});
      gw::Evaluator evaluator(twin.params, [] { return 1.0; });
      trainer.add(evaluator);
      trainer.fit(Data());
    }
    gw::LocalSgd<gw::AnyBackend, test::GpuCodec, gw::Sgd, float, gw::Cuda> local(
        nccl, net.params, gw::Dense{}, {}, {.period = 1, .delay = 1});
    local.step();
    local.flush();
  });
  CHECK(emulator::contexts() == 0b110);
}

TEST_CASE("a Trainer counts a backward that is only queued as computing") {
  struct Slow : GpuModel<> {
    using GpuModel::GpuModel;
    double train_batch(const Floats& /*data*/, gw::Batch /*batch*/) {
      test::succeed(emulator::enqueue(params.device().stream(),
                                      [] { std::this_thread::sleep_for(gw::Seconds(0.05)); }));
      return 0;
    }
    static gw::Score evaluate_batch(const Floats& /*data*/, gw::Batch /*batch*/) { return {}; }
  };
  on_nccl(1, {}, [](gw::Nccl& nccl, gw::Cuda& gpu) {
    Slow net(gpu, {4});
    test::GpuStep dp(nccl, net.params, gw::Dense{}, gw::Sgd{});
    double computing = 0;
    gw::Trainer trainer(net, dp, {.batch_size = 1, .on_step = [&](const gw::StepReport& step) {
                                    computing = step.seconds.computing;
                                  }});
    trainer.fit(Floats(1));
    CHECK(computing > 0.049);
  });
}

TEST_CASE("two hosts of two GPUs compress once per host as the host does, with NCCL's own collectives") {
  test::on_machines({0, 0, 1, 1}, [](gw::AnyBackend& world) {
    const test::Gpu gpu(world.rank());
    gw::Nccl nccl{world, gpu.cuda};
    const std::vector<std::size_t> sizes{300, 3, 500};
    for (gw::AnyBackend* backend : {static_cast<gw::AnyBackend*>(&nccl), &world}) {
      test::Model on_host(sizes);
      GpuModel on_gpu(gpu.cuda, sizes);
      gw::DataParallel host_step(world, on_host.params, gw::parse_codec("topk:1"), test::with_momentum);
      test::GpuStep gpu_step(*backend, on_gpu.params, gpu_codec("topk:1"), test::with_momentum);
      for (std::size_t step = 0; step < 2; ++step) {
        if (step == 1) gpu_step.begin();
        on_host.set_gradient(test::gradient_of(test::rank_of(world), step, 803));
        on_gpu.g.set(on_host.g);
        const double norm = host_step.step().grad_norm;
        CHECK(counts_of([&] {
                CHECK(gpu_step.step().grad_norm == doctest::Approx(norm));
              }).sends_and_receives == 0);
      }
      CHECK(test::distance(on_gpu.w.get(), on_host.w) < 1e-5);
      CHECK(test::same_on_all_ranks(world, on_gpu.w.get()));

      test::GpuSync sync(*backend, on_gpu.params, gpu_codec("fp16"));
      on_gpu.g.set(Floats(803, static_cast<float>(world.rank())));
      sync.average();
      CHECK(on_gpu.g.get() == Floats(803, 1.5f));

      const auto local_sgd = [&](int delay) {
        return gw::LocalSgd<gw::AnyBackend, test::GpuCodec, gw::Sgd, float, gw::Cuda>(
            *backend, on_gpu.params, gpu_codec("fp16"), {.lr = 1},
            {.period = 2, .delay = delay, .host_as_worker = true});
      };
      if (backend == &nccl) test::check_error<gw::InvalidArgument>([&] { local_sgd(1); }, {"delay to 0"});
      auto local = local_sgd(backend == &nccl ? 0 : 1);
      on_gpu.w.set(Floats(803));
      for (int step = 0; step < 4; ++step) {
        on_gpu.g.set(Floats(803, static_cast<float>(world.rank())));
        local.step();
      }
      local.flush();
      CHECK(test::distance(on_gpu.w.get(), Floats(803, -6)) < 1e-2);
    }
  });
}

TEST_CASE("a host backend gets a GPU's gradients after they are compressed") {
  gw::run_threads(2, [](gw::Threads& world) {
    const test::Gpu gpu(world.rank());
    GpuModel model(gpu.cuda, {4096});
    test::GpuSync sync(world, model.params, gpu_codec("quantize:2"));
    CHECK(counts_of([&] { sync.average(); }).bytes_to_host < 4096 * sizeof(float) / 12);
  });
}

TEST_CASE("dense steps use NCCL's own collectives, also for a lone tensor with uneven shares") {
  on_nccl(3, {}, [](gw::Nccl& nccl, gw::Cuda& gpu) {
    GpuModel model(gpu, {1000});
    test::GpuStep dp(nccl, model.params, gw::Dense{}, gw::Sgd{.lr = 1});
    model.g.set(Floats(1000, static_cast<float>(nccl.rank())));
    const emulator::Counts counts = counts_of([&] { dp.step(); });
    CHECK(counts.groups == 3);  // The gradients, the votes and the weights.
    CHECK(counts.sends_and_receives == 0);
    CHECK(test::distance(model.w.get(), Floats(1000, -1)) < 1e-6);
  });
}

TEST_CASE("ranks that are threads do nothing else while only some have launched their part of an exchange") {
  emulator::groups_launched(0) = emulator::groups_launched(1) = 0;
  on_nccl(2, {}, [](gw::Nccl& nccl, gw::Cuda& gpu) {
    GpuModel model(gpu, {1024});
    test::GpuSync(nccl, model.params, Watchful{}).average();
  });
}

TEST_CASE("Nccl refuses the stream whose meaning depends on the thread") {
  test::check_error<gw::InvalidArgument>([] { const gw::Nccl nccl{gw::Cuda{cudaStreamPerThread}}; },
                                         {"cudaStreamPerThread"});
}

TEST_CASE("after begin, a bucket waits for the backward before its ready, and not for what follows") {
  on_nccl(2, {}, [](gw::Nccl& nccl, gw::Cuda& gpu) {
    GpuModel model(gpu, {64, 64});
    test::GpuSync sync(nccl, model.params, gw::Dense{}, {.bucket_bytes = 256});
    const OnGpu backward(gpu, Floats(128, static_cast<float>(nccl.rank())));
    const std::atomic<int>& launched = emulator::groups_launched(gpu.ordinal());
    const test::Gpu observer(gpu.ordinal());
    const auto exchanged = [&] { return test::download(observer.cuda, model.g.view()).back(); };
    sync.average();  // Freeing memory would wait for the gates.
    const int before = launched;
    sync.begin();
    auto first = std::make_unique<Gate>(gpu);
    gpu.copy(std::as_bytes(backward.view()), std::as_writable_bytes(model.g.span()));
    sync.ready({1});
    auto second = std::make_unique<Gate>(gpu);
    for (int polls = 0; launched == before && polls < 20'000; ++polls)
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    first.reset();
    for (int polls = 0; exchanged() != 0.5f && polls < 2000; ++polls)
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
    CHECK(exchanged() == 0.5f);
    second.reset();
    CHECK(sync.average().applied);
    CHECK(model.g.get() == Floats(128, 0.5f));
  });
}

TEST_CASE("from begin to its step, a sync has NCCL to itself") {
  on_nccl(2, {}, [](gw::Nccl& nccl, gw::Cuda& gpu) {
    GpuModel first(gpu, {5}), second(gpu, {5});
    test::GpuSync one(nccl, first.params, gw::Dense{}), other(nccl, second.params, gw::Dense{});
    one.begin();
    test::check_error<gw::InvalidArgument>([&] { other.begin(); }, {"begin needs NCCL"});
    nccl.barrier();
    CHECK(one.average().applied);
    other.begin();
    CHECK(other.average().applied);
    nccl.all_reduce(first.g.span());
    one.begin();
    test::check_error([&] { nccl.all_reduce(second.g.span()); }, {"all_reduce needs NCCL"});
  });
}
